//! The types of a binary's variables and arguments, from its DWARF, as far as labels need them.

use std::sync::Arc;

use addr2line::gimli::{
    self, AttributeValue, DebugInfoOffset, DebuggingInformationEntry, DwAt, Dwarf, EntriesTreeNode,
    Unit, UnitOffset,
};

use super::dwarf::{DebugFile, Slice, shared_file};
use super::image::Image;
use super::locate::SymbolSources;
use super::variables::Variable;

/// The limit on chains of typedefs, and on the nesting of namespaces and of anonymous members.
const MAX_DEPTH: usize = 32;
const MAX_MEMBERS: usize = 1 << 14;

/// An entry of the DWARF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeId {
    /// Whether it is in dwz's supplementary file.
    is_shared: bool,
    unit: DebugInfoOffset,
    entry: UnitOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Integer {
        bytes: u64,
        is_signed: bool,
    },
    /// To a type, unless that is `void` or not known.
    Pointer(Option<TypeId>),
    Array {
        element: Option<TypeId>,
        bytes: Option<u64>,
        /// Whether it has several dimensions.
        has_rows: bool,
    },
    /// Also a union or a class.
    Struct {
        id: TypeId,
        bytes: u64,
    },
    Float,
}

impl Type {
    /// An array of unknown elements.
    pub fn bytes_of(bytes: Option<u64>) -> Self {
        Self::Array { element: None, bytes, has_rows: false }
    }

    /// What is assumed without debug information.
    pub const WORD: Self = Self::Integer { bytes: 8, is_signed: true };

    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Integer { bytes, .. } | Self::Struct { bytes, .. } => Some(bytes),
            Self::Pointer(_) => Some(8),
            Self::Array { bytes, .. } => bytes,
            Self::Float => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub bit_offset: u64,
    /// Set for a bit field.
    pub bits: Option<u64>,
    pub kind: Option<TypeId>,
}

pub struct Types {
    own: DebugFile,
    shared: Option<DebugFile>,
}

/// An entry, with what it takes to follow its references.
struct Cursor<'a, 'data> {
    dwarf: &'a Dwarf<Slice<'data>>,
    unit: &'a Unit<Slice<'data>>,
    entry: &'a DebuggingInformationEntry<Slice<'data>>,
    is_shared: bool,
}

/// An attribute's reference to an entry, which may be in another unit.
#[derive(Clone, Copy)]
enum Reference {
    Known(TypeId),
    InSection { is_shared: bool, offset: DebugInfoOffset },
}

impl<'data> Cursor<'_, 'data> {
    fn id_of(&self, entry: UnitOffset) -> Option<TypeId> {
        Some(TypeId {
            is_shared: self.is_shared,
            unit: self.unit.header.debug_info_offset()?,
            entry,
        })
    }

    fn id(&self) -> Option<TypeId> {
        self.id_of(self.entry.offset())
    }

    fn number(&self, name: DwAt) -> Option<u64> {
        self.entry.attr_value(name)?.udata_value()
    }

    fn text(&self, name: DwAt) -> Option<&'data [u8]> {
        Some(self.dwarf.attr_string(self.unit, self.entry.attr_value(name)?).ok()?.slice())
    }

    fn reference(&self, name: DwAt) -> Option<Reference> {
        Some(match self.entry.attr_value(name)? {
            AttributeValue::UnitRef(entry) => Reference::Known(self.id_of(entry)?),
            AttributeValue::DebugInfoRef(offset) => {
                Reference::InSection { is_shared: self.is_shared, offset }
            }
            AttributeValue::DebugInfoRefSup(offset) => {
                Reference::InSection { is_shared: true, offset }
            }
            _ => return None,
        })
    }

    fn is_declaration(&self) -> bool {
        self.entry.attr_value(gimli::DW_AT_declaration).is_some()
    }

    fn is_struct(&self) -> bool {
        use gimli::{DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_union_type};
        [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type].contains(&self.entry.tag())
    }

    /// The address of a variable that is not thread-local.
    fn address(&self) -> Option<u64> {
        let location = self.entry.attr_value(gimli::DW_AT_location)?.exprloc_value()?;
        match location.operations(self.unit.encoding()).next().ok()?? {
            gimli::Operation::Address { address } => Some(address),
            gimli::Operation::AddressIndex { index } => self.dwarf.address(self.unit, index).ok(),
            _ => None,
        }
    }

    fn starts_at(&self, address: u64) -> bool {
        let Ok(mut ranges) = self.dwarf.die_ranges(self.unit, self.entry) else { return false };
        std::iter::from_fn(|| ranges.next().ok()?).any(|range| range.begin == address)
    }

    /// Calls `visit` with each child.
    fn for_each_child(&self, mut visit: impl FnMut(&Cursor)) -> Option<()> {
        let mut tree = self.unit.entries_tree(Some(self.entry.offset())).ok()?;
        let mut children = tree.root().ok()?.children();
        for _ in 0..MAX_MEMBERS {
            let Some(child) = children.next().ok()? else { break };
            visit(&Cursor { entry: child.entry(), ..*self });
        }
        Some(())
    }
}

impl Types {
    pub fn open(image: &Arc<Image>) -> Option<Self> {
        let shared = shared_file(image, &SymbolSources::default());
        Some(Self { own: DebugFile::new(image)?, shared: shared.as_ref().and_then(DebugFile::new) })
    }

    fn dwarf(&self, is_shared: bool) -> Option<Dwarf<Slice<'_>>> {
        match is_shared {
            true => Some(self.shared.as_ref()?.dwarf()),
            false => Some(self.own.dwarf_with(self.shared.as_ref())),
        }
    }

    fn with<T>(&self, id: TypeId, read: impl FnOnce(&Cursor) -> Option<T>) -> Option<T> {
        let dwarf = &self.dwarf(id.is_shared)?;
        let unit = &dwarf.unit(dwarf.debug_info.header_from_offset(id.unit).ok()?).ok()?;
        read(&Cursor { dwarf, unit, entry: &unit.entry(id.entry).ok()?, is_shared: id.is_shared })
    }

    fn follow(&self, from: &Cursor, name: DwAt) -> Option<TypeId> {
        let (is_shared, offset) = match from.reference(name)? {
            Reference::Known(id) => return Some(id),
            Reference::InSection { is_shared, offset } => (is_shared, offset),
        };
        let mut headers = self.dwarf(is_shared)?.units();
        std::iter::from_fn(|| headers.next().ok()?).find_map(|header| {
            let entry = offset.to_unit_offset(&header)?;
            Some(TypeId { is_shared, unit: header.debug_info_offset()?, entry })
        })
    }

    /// The first result of `find` for an entry at the top of a unit or of a namespace.
    fn search<T>(&self, find: &dyn Fn(&Cursor) -> Option<T>) -> Option<T> {
        fn below<'a, T>(
            node: EntriesTreeNode<Slice<'a>>,
            visit: &dyn Fn(&DebuggingInformationEntry<Slice<'a>>) -> Option<T>,
            depth: usize,
        ) -> Option<T> {
            let mut children = node.children();
            while let Some(child) = children.next().ok()? {
                let found = match child.entry().tag() {
                    gimli::DW_TAG_namespace if depth < MAX_DEPTH => below(child, visit, depth + 1),
                    _ => visit(child.entry()),
                };
                if found.is_some() {
                    return found;
                }
            }
            None
        }
        [false, true].into_iter().find_map(|is_shared| {
            let dwarf = &self.dwarf(is_shared)?;
            let mut headers = dwarf.units();
            std::iter::from_fn(|| headers.next().ok()?).find_map(|header| {
                let unit = &dwarf.unit(header).ok()?;
                let mut tree = unit.entries_tree(None).ok()?;
                below(
                    tree.root().ok()?,
                    &|entry| find(&Cursor { dwarf, unit, entry, is_shared }),
                    0,
                )
            })
        })
    }

    /// The type of a variable, a parameter or a function's result. A definition may leave that to its
    /// declaration.
    fn type_of(&self, mut id: TypeId) -> Option<TypeId> {
        for _ in 0..MAX_DEPTH {
            let step = |it: &Cursor| {
                let links = [gimli::DW_AT_specification, gimli::DW_AT_abstract_origin];
                let own = self.follow(it, gimli::DW_AT_type).map(Ok);
                own.or_else(|| links.into_iter().find_map(|link| self.follow(it, link)).map(Err))
            };
            match self.with(id, step)? {
                Ok(found) => return Some(found),
                Err(declaration) => id = declaration,
            }
        }
        None
    }

    pub fn of_variable(&self, variable: &Variable) -> Option<Type> {
        let is_it = |it: &Cursor| {
            let name = it.text(gimli::DW_AT_linkage_name).or_else(|| it.text(gimli::DW_AT_name));
            match it.address() {
                Some(address) => !variable.is_thread_local && address == variable.address,
                None => variable.is_thread_local && name == Some(&variable.raw_name),
            }
        };
        let is_variable = |it: &Cursor| it.entry.tag() == gimli::DW_TAG_variable;
        let found = self.search(&|it| (is_variable(it) && is_it(it)).then(|| it.id())?)?;
        self.describe(self.type_of(found)?)
    }

    /// The types of the integer registers in which the function at `address` gets its arguments, as
    /// far as each argument takes one. A struct may take several, or none.
    pub fn of_arguments(&self, address: u64) -> Vec<Type> {
        let is_it =
            |it: &Cursor| it.entry.tag() == gimli::DW_TAG_subprogram && it.starts_at(address);
        let Some(function) = self.search(&|it| is_it(it).then(|| it.id())?) else {
            return Vec::new();
        };
        let describe = |id| self.describe(self.type_of(id)?);
        let mut parameters = Vec::new();
        if !matches!(describe(function), Some(Type::Struct { .. })) {
            self.with(function, |it| {
                it.for_each_child(|child| {
                    if child.entry.tag() == gimli::DW_TAG_formal_parameter {
                        parameters.extend(child.id());
                    }
                })
            });
        }
        let types = parameters.into_iter().map_while(describe).filter(|it| *it != Type::Float);
        types
            .take_while(|it| matches!(it, Type::Pointer(_) | Type::Integer { bytes: ..=8, .. }))
            .collect()
    }

    /// The struct or the typedef of this name.
    pub fn named(&self, name: &[u8]) -> Option<TypeId> {
        let find = |is_of_kind: fn(&Cursor) -> bool| {
            let is_it = |it: &Cursor| is_of_kind(it) && it.text(gimli::DW_AT_name) == Some(name);
            self.search(&|it| is_it(it).then(|| it.id())?)
        };
        find(|it| it.is_struct() && !it.is_declaration())
            .or_else(|| find(|it| it.entry.tag() == gimli::DW_TAG_typedef))
    }

    /// What a type is, without its qualifiers and typedefs.
    pub fn describe(&self, id: TypeId) -> Option<Type> {
        self.describe_within(id, MAX_DEPTH)
    }

    fn describe_within(&self, id: TypeId, depth: usize) -> Option<Type> {
        let depth = depth.checked_sub(1)?;
        self.with(id, |it| {
            let (inner, bytes) =
                (self.follow(it, gimli::DW_AT_type), it.number(gimli::DW_AT_byte_size));
            match it.entry.tag() {
                gimli::DW_TAG_pointer_type
                | gimli::DW_TAG_reference_type
                | gimli::DW_TAG_rvalue_reference_type => Some(Type::Pointer(inner)),
                gimli::DW_TAG_base_type => {
                    Some(match it.entry.attr_value(gimli::DW_AT_encoding)? {
                        AttributeValue::Encoding(
                            gimli::DW_ATE_float | gimli::DW_ATE_complex_float,
                        ) => Type::Float,
                        AttributeValue::Encoding(
                            gimli::DW_ATE_signed | gimli::DW_ATE_signed_char,
                        ) => Type::Integer { bytes: bytes?, is_signed: true },
                        _ => Type::Integer { bytes: bytes?, is_signed: false },
                    })
                }
                gimli::DW_TAG_enumeration_type if inner.is_none() => {
                    Some(Type::Integer { bytes: bytes?, is_signed: true })
                }
                gimli::DW_TAG_array_type => Some(self.array(it, inner, depth)),
                // Another unit has the members of a struct that this one only declares.
                _ if it.is_struct() && it.is_declaration() => self.describe_within(
                    self.named(it.text(gimli::DW_AT_name)?).filter(|&it| it != id)?,
                    depth / 2,
                ),
                _ if it.is_struct() => Some(Type::Struct { id, bytes: bytes? }),
                gimli::DW_TAG_subroutine_type => None,
                _ => self.describe_within(inner?, depth),
            }
        })
    }

    fn array(&self, array: &Cursor, element: Option<TypeId>, depth: usize) -> Type {
        let mut counts = Vec::new();
        array.for_each_child(|range| {
            let by_bound = || range.number(gimli::DW_AT_upper_bound)?.checked_add(1);
            counts.push(range.number(gimli::DW_AT_count).or_else(by_bound).filter(|&it| it > 0));
        });
        let size = element.and_then(|it| self.describe_within(it, depth)?.bytes());
        let bytes =
            size.and_then(|size| counts.iter().try_fold(size, |all, it| all.checked_mul((*it)?)));
        Type::Array { element, bytes, has_rows: counts.len() > 1 }
    }

    /// A struct's members, with those of its base classes and of its anonymous members.
    pub fn members(&self, id: TypeId) -> Vec<Member> {
        let (mut members, mut pending) = (Vec::new(), vec![(id, 0u64)]);
        for _ in 0..MAX_DEPTH * MAX_DEPTH {
            let Some((id, start)) = pending.pop().filter(|_| members.len() < MAX_MEMBERS) else {
                break;
            };
            let add = |it: &Cursor| {
                let is_member =
                    [gimli::DW_TAG_member, gimli::DW_TAG_inheritance].contains(&it.entry.tag());
                let Some(offset) = bit_offset(it).filter(|_| is_member && !it.is_declaration())
                else {
                    return;
                };
                let (bit_offset, kind) =
                    (start.wrapping_add(offset), self.follow(it, gimli::DW_AT_type));
                if let Some(name) = it.text(gimli::DW_AT_name) {
                    let name = String::from_utf8_lossy(name).into();
                    members.push(Member {
                        name,
                        bit_offset,
                        bits: it.number(gimli::DW_AT_bit_size),
                        kind,
                    });
                } else if let Some(Type::Struct { id, .. }) = kind.and_then(|it| self.describe(it))
                {
                    pending.push((id, bit_offset));
                }
            };
            self.with(id, |it| it.for_each_child(add));
        }
        members
    }
}

/// Where a member lies in its struct. `None` if that takes a computation, as for a virtual base class.
fn bit_offset(member: &Cursor) -> Option<u64> {
    if let Some(offset) = member.number(gimli::DW_AT_data_bit_offset) {
        return Some(offset);
    }
    let start = match member.entry.attr_value(gimli::DW_AT_data_member_location) {
        Some(location) => location.udata_value()?.checked_mul(8)?,
        None => 0,
    };
    // Before DWARF 5, a bit field's place is counted from the top of the integer that holds it.
    let Some(from_top) = member.number(gimli::DW_AT_bit_offset) else { return Some(start) };
    let top = start.checked_add(member.number(gimli::DW_AT_byte_size)?.checked_mul(8)?)?;
    top.checked_sub(from_top)?.checked_sub(member.number(gimli::DW_AT_bit_size)?)
}

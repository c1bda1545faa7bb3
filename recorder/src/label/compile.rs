//! Compiles an expression to a [`Recipe`], with the types of one binary if it has any.

use anyhow::{Context, Result, anyhow, bail, ensure};
use recorder_common::labels::fold::State;
use recorder_common::labels::path::{MAX_LOADS, Path, Recipe, form, start};

use super::syntax::{Expression, Form};
use crate::near_misses::NearMisses;
use crate::symbols::types::{Member, Type, TypeId, Types};
use crate::symbols::variables::{ThreadBlock, Variable, Variables};

const NEEDS_TYPES: &str = "install the binary's debug symbols, or use an offset, as in *(arg0 + 8)";

/// A part of an expression, as far as it is compiled.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub path: Path,
    /// Whether the path leads to the operand's address, and not to its value.
    pub is_place: bool,
    pub kind: Type,
}

impl Operand {
    pub fn value(path: Path, kind: Type) -> Self {
        Self { path, is_place: false, kind }.narrowed()
    }

    pub fn place(path: Path, kind: Type) -> Self {
        Self { path, is_place: true, kind }
    }

    pub fn constant(number: u64) -> Self {
        Self::value(Path { start: start::ZERO, addend: number, ..Path::default() }, Type::WORD)
    }

    /// Makes the path give only the bits of an integer.
    fn narrowed(mut self) -> Self {
        if let Type::Integer { bytes: bytes @ 1..=8, is_signed } = self.kind {
            let shift = 64 - 8 * bytes as u8;
            (self.path.left_shift, self.path.right_shift) = (shift, shift);
            self.path.is_signed = is_signed.into();
        }
        self
    }

    /// A tracepoint's record is in the kernel, so an offset from a field could reach any memory.
    fn check_is_outside_kernel(&self) -> Result<()> {
        ensure!(
            !self.path.ends_in_kernel(),
            "a tracepoint's field is in the kernel, so it takes no `&`, offset or index; use it whole"
        );
        Ok(())
    }

    fn plus(mut self, offset: u64) -> Self {
        self.path.addend = self.path.addend.wrapping_add(offset);
        self
    }

    /// Reads the operand, if it is in memory. As in C, an array or a struct stands for its address.
    fn loaded(mut self) -> Result<Self> {
        let bytes = match self.kind {
            Type::Float => bail!("a label cannot be a floating-point number; choose an integer"),
            Type::Integer { bytes: 0 | 9.., .. } => {
                bail!("its integer is not of 1 to 8 bytes; use u64()")
            }
            _ if !self.is_place => return Ok(self),
            Type::Array { .. } | Type::Struct { .. } => {
                return Ok(Self { is_place: false, ..self });
            }
            Type::Integer { bytes, .. } => bytes as u8,
            Type::Pointer(_) => 8,
        };
        let path = &mut self.path;
        let offset = (path.offsets.get_mut(usize::from(path.loads))).with_context(|| {
            format!("it reads memory more than {MAX_LOADS} times; start nearer its end")
        })?;
        *offset = std::mem::take(&mut path.addend);
        (path.loads, path.last_bytes) = (path.loads + 1, bytes);
        Ok(Self::value(self.path, self.kind))
    }

    /// Like [`Self::loaded`], for an operand that is used as a pointer.
    fn pointer(self) -> Result<Self> {
        let loaded = self.loaded()?;
        ensure!(
            loaded.path.right_shift == 0,
            "a number of {} bits is no pointer; use it by itself, or take its address with &",
            64 - loaded.path.right_shift
        );
        Ok(loaded)
    }
}

/// What the names in an expression mean.
pub trait Scope {
    /// `None` if there is no such variable or argument here, and the label has no value.
    fn root(&self, root: &Expression) -> Result<Option<Operand>>;
    fn types(&self) -> Option<&Types>;
}

/// The error for a root that the scope lacks.
#[derive(Debug, thiserror::Error)]
#[error("it is not in this binary")]
struct Absent;

struct Compiler<'a>(&'a dyn Scope);

impl Compiler<'_> {
    fn describe(&self, id: Option<TypeId>) -> Type {
        id.and_then(|id| self.0.types()?.describe(id)).unwrap_or(Type::WORD)
    }

    fn operand(&self, expression: &Expression) -> Result<Operand> {
        // Go's variables have dots in their names.
        if let Some(name) = expression.dotted_name()
            && let Some(variable) = self.0.root(&Expression::Variable(name))?
        {
            return Ok(variable);
        }
        Ok(match expression {
            Expression::Variable(_) => bail!(Absent),
            Expression::Argument(_) => self.0.root(expression)?.ok_or(Absent)?,
            Expression::Constant(number) => Operand::constant(*number),
            Expression::Target(of) => self.target(self.operand(of)?)?,
            Expression::Member(of, name) => self.member(self.operand(of)?, name)?,
            Expression::Address(of) => {
                let of = self.operand(of)?;
                ensure!(of.is_place, "`&` needs something that is in memory; drop it");
                of.check_is_outside_kernel()?;
                Operand::value(of.path, Type::Pointer(None))
            }
            Expression::Index(of, index) => {
                let first = self.target(self.operand(of)?)?;
                first.check_is_outside_kernel()?;
                let size =
                    first.kind.bytes().context("its elements have no size; use an offset")?;
                first.plus(index.wrapping_mul(size))
            }
            Expression::Offset(of, offset) => {
                let of = self.operand(of)?.pointer()?;
                of.check_is_outside_kernel()?;
                let kind = if matches!(of.kind, Type::Integer { .. }) {
                    of.kind
                } else {
                    Type::Pointer(None)
                };
                Operand { kind, ..of.plus(*offset) }
            }
            &Expression::Integer { ref of, bytes, is_signed } => {
                integer(self.operand(of)?, bytes, is_signed)?
            }
            Expression::Cast(of, name) => {
                let of = self.operand(of)?.pointer()?;
                let types = self
                    .0
                    .types()
                    .with_context(|| format!("a cast needs debug information; {NEEDS_TYPES}"))?;
                let target = (types.named(name.as_bytes())).with_context(|| {
                    format!("there is no struct or typedef `{name}`; check its name")
                })?;
                Operand { kind: Type::Pointer(Some(target)), ..of }
            }
        })
    }

    fn target(&self, of: Operand) -> Result<Operand> {
        let of = of.pointer()?;
        let kind = match of.kind {
            Type::Array { has_rows: true, .. } => {
                bail!("an array of several dimensions takes no index; use an offset in bytes")
            }
            Type::Pointer(target) | Type::Array { element: target, .. } => self.describe(target),
            _ => Type::WORD,
        };
        Ok(Operand::place(of.path, kind))
    }

    fn member(&self, of: Operand, name: &str) -> Result<Operand> {
        let (id, types) = match (of.kind, self.0.types()) {
            (_, None) => bail!("the member `{name}` needs debug information; {NEEDS_TYPES}"),
            (Type::Struct { id, .. }, Some(types)) if of.is_place => (id, types),
            (Type::Pointer(Some(_)), _) => bail!("`.{name}` follows a pointer; write `->{name}`"),
            _ => bail!(
                "what comes before `{name}` is not known to be a struct; cast it, as in \
                 ((struct NAME *)arg0)->{name}"
            ),
        };
        let members = types.members(id);
        if let Some(member) = members.iter().find(|member| member.name == name) {
            return self.known_member(of, member);
        }
        let mut near = NearMisses::new(name);
        members.iter().for_each(|member| near.offer(member.name.as_bytes()));
        Err(match &near.quoted()[..] {
            [] => anyhow!("the struct has no member `{name}`; check it with gdb's `ptype`"),
            near => {
                anyhow!("the struct has no member `{name}`; did you mean {}?", near.join(" or "))
            }
        })
    }

    fn known_member(&self, of: Operand, member: &Member) -> Result<Operand> {
        let place = Operand { kind: self.describe(member.kind), ..of.plus(member.bit_offset / 8) };
        let (Some(bits), Type::Integer { is_signed, .. }) = (member.bits, place.kind) else {
            return Ok(place);
        };
        let end = (member.bit_offset % 8).saturating_add(bits);
        ensure!((1..=64).contains(&end) && bits > 0, "its bit field is too wide; use an offset");
        let mut field =
            Operand { kind: Type::Integer { bytes: end.div_ceil(8), is_signed }, ..place }
                .loaded()?;
        (field.path.left_shift, field.path.right_shift) = (64 - end as u8, 64 - bits as u8);
        Ok(field)
    }

    /// The pointer and the length in a struct that has nothing else, like a string of Go, Rust or
    /// nginx.
    fn counted_text(&self, of: Operand, id: TypeId) -> Option<[Operand; 2]> {
        let members = self.0.types()?.members(id);
        let [first, second] = <&[Member; 2]>::try_from(&members[..]).ok()?.each_ref();
        let [first, second] =
            [self.known_member(of, first).ok()?, self.known_member(of, second).ok()?];
        match (first.kind, second.kind) {
            (Type::Pointer(_), Type::Integer { .. }) => Some([first, second]),
            (Type::Integer { .. }, Type::Pointer(_)) => Some([second, first]),
            _ => None,
        }
    }

    fn text(&self, address: &Expression, length: Option<&Expression>) -> Result<Recipe> {
        let address = self.operand(address)?;
        let (form, [address, length]) = match (length, address.kind) {
            (Some(length), _) => (form::TEXT, [address, self.operand(length)?]),
            (None, Type::Struct { id, .. }) => {
                let parts = self.counted_text(address, id);
                (
                    form::COUNTED_TEXT,
                    parts.context("a struct is no text; name the member that has it")?,
                )
            }
            (None, Type::Array { bytes: Some(bytes), .. }) => {
                (form::TEXT, [address, Operand::constant(bytes)])
            }
            (None, _) => (form::TEXT, [address, Operand::constant(u64::MAX)]),
        };
        Ok(Recipe {
            value: address.pointer()?.path,
            length: length.loaded()?.path,
            form,
            ..Recipe::default()
        })
    }

    fn recipe(&self, form: &Form) -> Result<Recipe> {
        match form {
            Form::Text { address, length, is_shaped } => {
                let fold = if *is_shaped { State::Shape as u16 } else { 0 };
                Ok(Recipe { fold, ..self.text(address, length.as_ref())? })
            }
            Form::Number { value, is_hex } => {
                let operand = self.operand(value)?;
                ensure!(
                    *is_hex || !matches!(operand.kind, Type::Array { .. } | Type::Struct { .. }),
                    "an array or a struct is no number; use str() for text, or name a part of it"
                );
                let Operand { mut path, kind, .. } = operand.loaded()?;
                let form = match kind {
                    Type::Integer { .. } if *is_hex => form::HEX,
                    Type::Integer { .. } => form::NUMBER,
                    _ => form::POINTER,
                };
                if form != form::NUMBER {
                    path.is_signed = 0;
                }
                Ok(Recipe { value: path, form, ..Recipe::default() })
            }
        }
    }
}

/// Converts to an integer type. Of something in memory, no more is read than that type has.
fn integer(of: Operand, bytes: u64, is_signed: bool) -> Result<Operand> {
    let kind = Type::Integer { bytes, is_signed };
    let is_narrower = matches!(of.kind, Type::Integer { bytes: own, .. } if own < bytes);
    if of.is_place && !is_narrower {
        return Operand { kind, ..of }.loaded();
    }
    let loaded = of.loaded()?;
    let Path { left_shift, right_shift, .. } = loaded.path;
    let keeps_its_bits = left_shift != right_shift || u64::from(right_shift) > 64 - 8 * bytes;
    Ok(if keeps_its_bits { loaded } else { Operand::value(loaded.path, kind) })
}

/// `None` if the scope lacks what the expression starts from.
pub fn compile(form: &Form, scope: &dyn Scope) -> Result<Option<Recipe>> {
    match Compiler(scope).recipe(form) {
        Err(error) if error.is::<Absent>() => Ok(None),
        compiled => compiled.map(Some),
    }
}

/// The path to a variable's address.
pub(super) fn path_to(variable: &Variable, variables: &Variables) -> Result<Path> {
    let path = Path { start: start::BASE, addend: variable.address, ..Path::default() };
    if !variable.is_thread_local {
        return Ok(path);
    }
    let block = variables.thread_block().context(
        "the variable is thread-local, and its own library never uses it; choose another",
    )?;
    let (start, slot, slot_target) = match block {
        ThreadBlock::Fixed(offset) => {
            let addend = variable.address.wrapping_add(offset);
            return Ok(Path { start: start::THREAD_POINTER, addend, ..path });
        }
        ThreadBlock::ByOffset { slot, target } => (start::BLOCK_BY_OFFSET, slot, target),
        ThreadBlock::ByModule { slot } => (start::BLOCK_BY_MODULE, slot, 0),
        ThreadBlock::ByDescriptor { slot, target } => (start::BLOCK_BY_DESCRIPTOR, slot, target),
    };
    Ok(Path { start, slot, slot_target, is_musl: variables.is_for_musl().into(), ..path })
}

impl Scope for Variables {
    fn root(&self, root: &Expression) -> Result<Option<Operand>> {
        let Expression::Variable(name) = root else { return Ok(None) };
        let Some(variable) = self.find(name)? else { return Ok(None) };
        let by_size = match variable.size {
            bytes @ (1 | 2 | 4 | 8) => Type::Integer { bytes, is_signed: true },
            bytes => Type::bytes_of(Some(bytes).filter(|&it| it > 0)),
        };
        let kind = self.types().and_then(|types| types.of_variable(&variable)).unwrap_or(by_size);
        Ok(Some(Operand::place(path_to(&variable, self)?, kind)))
    }

    fn types(&self) -> Option<&Types> {
        self.types()
    }
}

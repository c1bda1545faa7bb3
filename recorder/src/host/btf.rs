//! Finds struct members and functions in the kernel's BTF, without building a type graph.

use std::fs::File;
use std::io::Read;

use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use crate::mapped::Mapped;

const PATH: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u32 = 0xeb9f;
/// Anonymous structs and unions nest far less than this.
const MAX_NESTING: u32 = 8;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNC: u32 = 12;

/// The bytes of the running kernel's BTF. Kernels from 6.16 on let it be mapped.
pub fn of_this_kernel() -> std::io::Result<Box<dyn AsRef<[u8]>>> {
    let mut file = File::open(PATH)?;
    if let Ok(mapped) = Mapped::private(&file) {
        return Ok(Box::new(mapped));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Box::new(bytes))
}

pub struct Btf<'a> {
    types: &'a [U32],
    strings: &'a [u8],
    /// The index in `types` at which each type starts, in the order of their ids, from id 1 on.
    starts: Vec<u32>,
    /// The ids of the structs, which are few of the types, and nearly all that is looked for.
    structs: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// Whether members' offsets share their word with a bit field's size.
    has_bit_fields: bool,
    /// For a struct, its size in bytes.
    size: u32,
    /// The words that follow the type's header, such as a struct's members.
    details: &'a [U32],
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = <[U32; 6]>::ref_from_prefix(bytes).ok()?;
        let [magic, header_len, types_at, types_len, strings_at, strings_len] =
            header.map(|word| word.get() as usize);
        if magic as u32 & 0xffff != MAGIC {
            return None;
        }
        let body = bytes.get(header_len..)?;
        let types = <[U32]>::ref_from_bytes(body.get(types_at..)?.get(..types_len)?).ok()?;
        let strings = body.get(strings_at..)?.get(..strings_len)?;
        let mut btf = Self { types, strings, starts: Vec::new(), structs: Vec::new() };
        let mut start = 0;
        // A type of an unknown kind has an unknown size, so parsing stops there. The types before
        // it are still usable.
        while let Some(found) = btf.type_at(start) {
            btf.starts.push(start as u32);
            btf.structs.extend((found.kind == STRUCT).then_some(btf.starts.len() as u32));
            start += 3 + found.details.len();
        }
        Some(btf)
    }

    fn type_at(&self, start: usize) -> Option<Type<'a>> {
        let ([name, info, size], rest) = self.types.get(start..)?.split_first_chunk()?;
        let (kind, count) = (info.get() >> 24 & 0x7f, (info.get() & 0xff_ffff) as usize);
        let detail_words = match kind {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 1,
            3 => 3,
            6 | 13 => 2 * count,
            4 | 5 | 15 | 19 => 3 * count,
            _ => return None,
        };
        Some(Type {
            name: name.get(),
            kind,
            has_bit_fields: info.get() >> 31 != 0,
            size: size.get(),
            details: rest.get(..detail_words)?,
        })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text =
            self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        text.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// A type's id, and the type.
    fn find(&self, kind: u32, name: &str) -> Option<(u32, Type<'a>)> {
        let if_named = |id: u32| {
            let found = self.type_at(self.starts[id as usize - 1] as usize)?;
            (found.kind == kind && self.is_named(found.name, name)).then_some((id, found))
        };
        match kind {
            STRUCT => self.structs.iter().copied().find_map(if_named),
            _ => (1..=self.starts.len() as u32).find_map(if_named),
        }
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        Some(self.find(FUNC, name)?.0)
    }

    pub fn typedef_id(&self, name: &str) -> Option<u32> {
        Some(self.find(TYPEDEF, name)?.0)
    }

    pub fn size(&self, structure: &str) -> Option<u64> {
        Some(self.find(STRUCT, structure)?.1.size.into())
    }

    /// The byte offset of a member, which may lie in an anonymous struct or union.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u64> {
        self.offsets(structure, [member]).map(|[offset]| offset)
    }

    /// Like [`Self::offset`] for several members, with only one search for the struct.
    pub fn offsets<const N: usize>(&self, structure: &str, members: [&str; N]) -> Option<[u64; N]> {
        let outer = self.find(STRUCT, structure)?.1;
        let mut offsets = [0; N];
        for (offset, member) in offsets.iter_mut().zip(members) {
            *offset = self.member_offset(outer, member, MAX_NESTING, &mut 4096)?;
        }
        Some(offsets)
    }

    /// `visits` bounds the work on types that contain themselves.
    fn member_offset(
        &self,
        outer: Type,
        wanted: &str,
        depth: u32,
        visits: &mut u32,
    ) -> Option<u64> {
        outer.details.as_chunks().0.iter().find_map(|[name, id, offset]| {
            *visits = visits.checked_sub(1)?;
            let bits = if outer.has_bit_fields { offset.get() & 0xff_ffff } else { offset.get() };
            if name.get() != 0 {
                return self.is_named(name.get(), wanted).then_some(u64::from(bits / 8));
            }
            let inner = self.type_at(*self.starts.get(id.get().checked_sub(1)? as usize)? as usize);
            let inner = inner.filter(|inner| matches!(inner.kind, STRUCT | UNION))?;
            Some(
                u64::from(bits / 8)
                    + self.member_offset(inner, wanted, depth.checked_sub(1)?, visits)?,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_found_inside_anonymous_unions() {
        let strings = b"\0outer\0a\0b\0";
        #[rustfmt::skip]
        let types: [u32; 19] = [
            0, 1 << 24, 8, 64,
            0, UNION << 24 | 1, 8,  9, 1, 0,
            1, STRUCT << 24 | 2, 24,  7, 1, 0,  0, 2, 128,
        ];
        let header = [MAGIC | 1 << 16, 24, 0, 76, 76, strings.len() as u32];
        let mut bytes: Vec<u8> =
            header.iter().chain(&types).flat_map(|word| word.to_le_bytes()).collect();
        bytes.extend(strings);
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(
            [btf.offset("outer", "a"), btf.offset("outer", "b"), btf.offset("outer", "c")],
            [Some(0), Some(16), None]
        );
        assert!(Btf::parse(&bytes[..50]).is_none());
    }
}

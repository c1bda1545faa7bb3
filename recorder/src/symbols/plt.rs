//! Creates symbols, such as `memcpy@plt`, for the PLT stubs through which a binary calls libraries.

use foldhash::HashMap;
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
};

use super::image::Image;
use super::table::SymbolTable;

/// This limit and the next two are far above what any real binary needs. Beyond them, a stub has no
/// symbol, or is named after its offset.
const MAX_STUBS: usize = 1 << 17;
const MAX_NAME_BYTES: usize = 16 << 20;
const MAX_RELOCATIONS: usize = 1 << 21;

/// Takes a stub's code and address, and returns the address of its GOT entry.
type FindSlot = fn(&[u8], u64) -> Option<u64>;

struct Stub {
    offset: u64,
    len: u64,
    /// The address of the GOT entry that the stub jumps through.
    slot: Option<u64>,
}

/// Names each stub after the relocation of its GOT entry, which works for every linker's layout.
pub fn add_stubs(table: &mut SymbolTable, image: &Image) -> Option<()> {
    let elf = image.elf()?;
    let mut stubs = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got"] {
        let Some(section) = elf.section_by_name(name) else { continue };
        let (Some((offset, _)), Ok(code)) = (section.file_range(), section.data()) else {
            continue;
        };
        let (stub_len, slot_of): (usize, FindSlot) = match elf.architecture() {
            Architecture::X86_64
                if code.starts_with(&[0xff, 0x25]) && code.get(6..8) == Some(&[0x66, 0x90]) =>
            {
                (8, x86_slot)
            }
            Architecture::X86_64 => (16, x86_slot),
            Architecture::Aarch64 => (16, aarch64_slot),
            _ => return None,
        };
        table.cut_at(offset);
        let room = MAX_STUBS - stubs.len();
        for (code, at) in code.chunks_exact(stub_len).zip((0..).step_by(stub_len)).take(room) {
            let slot = slot_of(code, section.address().wrapping_add(at));
            stubs.push(Stub { offset: offset + at, len: stub_len as u64, slot });
        }
    }
    let targets = targets(&elf, &stubs, table, image);
    let mut entries = Vec::new();
    let mut name_bytes = 0;
    for run in
        stubs.chunk_by(|a, b| a.slot.is_none() && b.slot.is_none() && a.offset + a.len == b.offset)
    {
        let Stub { offset, len, slot } = run[0];
        let name = match slot.map(|slot| targets.get(&slot)) {
            Some(Some(Some(target))) if name_bytes < MAX_NAME_BYTES => {
                [target, &b"@plt"[..]].concat()
            }
            Some(_) => format!("offset_{offset:#x}@plt").into_bytes(),
            None => b".plt".into(),
        };
        name_bytes += name.len();
        entries.push(table.entry_named(offset, len * run.len() as u64, &name));
    }
    table.extend(entries);
    Some(())
}

/// For each stub's GOT entry, the name of the function that it will point to.
fn targets(
    elf: &object::File,
    stubs: &[Stub],
    table: &SymbolTable,
    image: &Image,
) -> HashMap<u64, Option<Vec<u8>>> {
    let mut targets: HashMap<_, _> =
        stubs.iter().filter_map(|stub| Some((stub.slot?, None))).collect();
    let symbols = elf.dynamic_symbol_table();
    let (Some(low), Some(high)) = (targets.keys().min().copied(), targets.keys().max().copied())
    else {
        return targets;
    };
    let mut room = MAX_NAME_BYTES;
    for (slot, relocation) in elf
        .dynamic_relocations()
        .into_iter()
        .flatten()
        .take(MAX_RELOCATIONS)
        .filter(|(slot, _)| (low..=high).contains(slot))
    {
        let Some(target) = targets.get_mut(&slot) else { continue };
        let name = match relocation.target() {
            RelocationTarget::Symbol(index) => symbols
                .as_ref()
                .and_then(|symbols| symbols.symbol_by_index(index).ok()?.name_bytes().ok()),
            // An IFUNC: the addend is the address of its resolver, which has the function's name.
            _ => image.offset_of(relocation.addend() as u64).and_then(|offset| {
                let resolver = &table.entries()[table.find(offset)?];
                (resolver.start == offset).then(|| table.raw_name(resolver))
            }),
        };
        let Some(left) = room.checked_sub(name.map_or(0, <[u8]>::len)) else { break };
        room = left;
        *target = name.map(Vec::from);
    }
    targets
}

/// Decodes `[endbr64] [bnd] jmp *disp(%rip)`.
fn x86_slot(code: &[u8], address: u64) -> Option<u64> {
    let rest = code.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(code);
    let rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest).strip_prefix(&[0xff, 0x25])?;
    let (displacement, rest) = rest.split_first_chunk()?;
    let next = address.wrapping_add((code.len() - rest.len()) as u64);
    Some(next.wrapping_add_signed(i32::from_le_bytes(*displacement).into()))
}

/// Decodes `adrp x16, page; ldr x17, [x16, #offset]`.
fn aarch64_slot(code: &[u8], address: u64) -> Option<u64> {
    let [adrp, ldr] = [0, 1].map(|index| u32::from_le_bytes(code.as_chunks().0[index]));
    let pages = ((adrp >> 5 << 2 | adrp >> 29 & 3) << 11) as i32 >> 11;
    let page = (address & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
    let matches = adrp & 0x9f00_001f == 0x9000_0010 && ldr & 0xffc0_03ff == 0xf940_0211;
    matches.then(|| page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_got_entry_of_an_aarch64_stub_is_decoded() {
        // adrp x16, 0x20000; ldr x17, [x16, #8], at 0x5f0
        let code = [0x9000_0110u32, 0xf940_0611].map(u32::to_le_bytes).concat();
        assert_eq!(aarch64_slot(&code, 0x5f0), Some(0x2_0008));
    }
}

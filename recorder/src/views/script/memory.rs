//! Formats data sources, page sizes and branch stack entries as perf prints them.

/// The names of the set bits.
fn names(bits: u64, names: &[&'static str]) -> Vec<&'static str> {
    names
        .iter()
        .enumerate()
        .filter(|(bit, name)| bits >> bit & 1 != 0 && !name.is_empty())
        .map(|(_, &name)| name)
        .collect()
}

fn either(names: &[&str]) -> String {
    if names.is_empty() { "N/A".into() } else { names.join(" or ") }
}

/// Decodes `PERF_SAMPLE_DATA_SRC`, which is a `union perf_mem_data_src`.
pub fn data_source(source: u64) -> String {
    let field = |shift: u32, width: u32| source >> shift & ((1 << width) - 1);
    let operation = names(field(0, 5), &["N/A", "LOAD", "STORE", "PFETCH", "EXEC"])
        .first()
        .copied()
        .unwrap_or("No");
    let snoop = either(&names(
        field(19, 5) | field(38, 2) << 5,
        &["N/A", "None", "Hit", "Miss", "HitM", "Fwd", "Peer"],
    ));
    let tlb = either(&names(field(26, 7), &["N/A", "", "", "L1", "L2", "Walker", "Fault"]));
    let tlb_result = names(field(26, 7), &["", " hit", " miss"]).concat();
    let lock = names(field(24, 2), &["N/A", "Yes"]).first().copied().unwrap_or("No");
    let blocked = if field(40, 1) != 0 || field(40, 3) == 0 {
        " N/A".into()
    } else {
        names(field(40, 3), &["", " Data", " Addr"]).concat()
    };
    format!(
        "|OP {operation}|LVL {}|SNP {snoop}|TLB {tlb}{tlb_result}|LCK {lock}|BLK {blocked}",
        level(&field)
    )
}

/// The memory level. Newer kernels give it as a number (`mem_lvl_num`), and older ones as a bit in
/// `mem_lvl`.
fn level(field: &dyn Fn(u32, u32) -> u64) -> String {
    const NUMBERED: [&str; 15] = [
        "",
        "L1",
        "L2",
        "L3",
        "L4",
        "L2 MHB",
        "Memory-side Cache",
        "Unknown level 7",
        "Uncached",
        "CXL",
        "I/O",
        "Any cache",
        "LFB/MAB",
        "RAM",
        "PMEM",
    ];
    const HOPS: [&str; 5] =
        ["", "core, same node ", "node, same socket ", "socket, same board ", "board "];
    const BY_BIT: [&str; 11] = [
        "L1",
        "LFB/MAB",
        "L2",
        "L3",
        "Local RAM",
        "Remote RAM (1 hop)",
        "Remote RAM (2 hops)",
        "Remote Cache (1 hop)",
        "Remote Cache (2 hops)",
        "I/O",
        "Uncached",
    ];
    let result = names(field(6, 2), &["hit", "miss"]).first().copied().unwrap_or("");
    match (
        NUMBERED.get(field(33, 4) as usize).filter(|name| !name.is_empty()),
        names(field(8, 11), &BY_BIT),
    ) {
        (Some(name), _) => {
            let remote = if field(37, 1) != 0 { "Remote " } else { "" };
            format!("{remote}{}{name} {result}", HOPS.get(field(43, 3) as usize).unwrap_or(&""))
        }
        (None, levels) if levels.is_empty() => "N/A".into(),
        (None, levels) => format!("{} {result}", either(&levels)),
    }
}

pub fn page_size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(3);
    if bytes == 0 {
        "N/A".into()
    } else {
        format!("{}{}", bytes >> (10 * unit), ["B", "K", "M", "G"][unit as usize])
    }
}

/// One entry of a branch stack.
pub fn branch([from, to, flags]: [u64; 3]) -> String {
    const KINDS: [&str; 15] = [
        "",
        "COND",
        "UNCOND",
        "IND",
        "CALL",
        "IND_CALL",
        "RET",
        "SYSCALL",
        "SYSRET",
        "COND_CALL",
        "COND_RET",
        "ERET",
        "IRQ",
        "SERROR",
        "NO_TX",
    ];
    const SPECULATION: [&str; 4] =
        ["-", "SPEC_WRONG_PATH", "NON_SPEC_CORRECT_PATH", "SPEC_CORRECT_PATH"];
    let mark =
        |bits, letters: &[&'static str]| names(bits, letters).first().copied().unwrap_or("-");
    let prediction = mark(flags, &["M", "P"]);
    let in_transaction = mark(flags >> 2, &["X"]);
    let aborted = mark(flags >> 3, &["A"]);
    let kind = KINDS.get((flags >> 20 & 15) as usize).unwrap_or(&"");
    let speculation = SPECULATION[(flags >> 24 & 3) as usize];
    format!(
        " {from:#x}/{to:#x}/{prediction}/{in_transaction}/{aborted}/{}/{kind}/{speculation} ",
        flags >> 4 & 0xffff
    )
}

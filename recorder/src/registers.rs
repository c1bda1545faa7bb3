//! perf's names and numbers for the registers of each architecture.

const X86: &[&str] = &[
    "AX", "BX", "CX", "DX", "SI", "DI", "BP", "SP", "IP", "FLAGS", "CS", "SS", "DS", "ES", "FS",
    "GS", "R8", "R9", "R10", "R11", "R12", "R13", "R14", "R15",
];

const AARCH64: &[&str] = &[
    "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14",
    "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27",
    "x28", "x29", "lr", "sp", "pc",
];

const ARM: &[&str] = &[
    "r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10", "fp", "ip", "sp", "lr", "pc",
];

/// The registers' names in the order of their numbers. `machine` is as `uname -m` prints it.
pub fn names(machine: &str) -> &'static [&'static str] {
    match machine {
        "x86_64" | "x86" | "i386" | "i486" | "i586" | "i686" => X86,
        "aarch64" | "arm64" => AARCH64,
        _ if machine.starts_with("arm") => ARM,
        _ => &[],
    }
}

/// The number and name of each register that this machine's kernel can sample.
pub fn samplable() -> impl Iterator<Item = (usize, &'static str)> {
    let all = names(std::env::consts::ARCH).iter().copied().enumerate();
    all.filter(|(_, name)| !matches!(*name, "DS" | "ES" | "FS" | "GS"))
}

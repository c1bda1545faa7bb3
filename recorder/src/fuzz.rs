//! The entry points of the fuzz targets in `tests/fuzz`. No input may cause a panic, a hang or a
//! huge allocation.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::sync::LazyLock;

use clap::{ArgMatches, CommandFactory};
use recorder_common::field::Values;
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempDir;

use crate::cli::{Command, dispatch};
use crate::filter::predicate::Predicate;
use crate::filter::{Filter, FilterContext};
use crate::format::Pid;
use crate::format::tracing::{self, KernelLookup, Preamble, TracePrinter, Tracepoint};
use crate::host::btf::Btf;
use crate::label::Label;
use crate::label::arguments::Arguments;
use crate::plan::events::{self, Pmus};
use crate::symbols::image::Image;
use crate::symbols::jit::Compiler;
use crate::symbols::sites::SiteFinder;
use crate::symbols::spelling::spellings;
use crate::symbols::{Description, Origin, Place, SymbolSources, Symbols, unwind};

/// The files of a fake machine: its kallsyms, and the sysfs entries of two types of core. It has no
/// binaries.
static MACHINE: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in [
        ("kallsyms", "ffffffff81000000 T _text\nffffffff81001000 T work\n"),
        ("pmus/cpu_atom/type", "10"),
        ("pmus/cpu_atom/cpus", "4-7"),
        ("pmus/cpu_core/type", "4"),
        ("pmus/cpu_core/cpus", "0-3"),
        ("pmus/cpu_core/format/event", "config:0-7,32-35"),
        ("pmus/cpu_core/format/ldlat", "config1:0-63"),
        ("pmus/cpu_core/events/mem-loads", "event=0xcd,ldlat=3"),
        ("pmus/cpu_core/events/tuned", "event=1,ldlat=?"),
    ] {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
});

const FORMAT: &str = "name: demo\nID: 7\nformat:\n\
    \tfield:int delta;\toffset:0;\tsize:4;\tsigned:1;\n\
    \tfield:char name[4];\toffset:4;\tsize:4;\tsigned:0;\n\
    \tfield:__data_loc char[] path;\toffset:8;\tsize:4;\tsigned:0;\n\
    \tfield:void * site;\toffset:16;\tsize:8;\tsigned:0;\n\n\
    print fmt: \"%5d %s %s %pS %s\", REC->delta / 3 << 2, REC->name, __get_str(path), REC->site, \
    REC->delta ? __print_flags((u8)REC->delta, \"|\", { 1, \"A\" }, { 2, \"B\" }) : \"none\"\n";
const RAW: &[u8] = b"\xfe\xff\xff\xffab\0\0\x0c\0\x03\0/x\0\0\x10\0\0\x81\xff\xff\xff\xff";

/// Reads a perf.data file with the reading commands, which print to standard output.
pub fn recording(bytes: &[u8]) {
    const COMMANDS: [&str; 6] = [
        "report --header --sort comm,dso,sym",
        "report --json --filter comm!=a||period>9||stack==work",
        "script --show-task-events --show-mmap-events --show-switch-events --show-lost-events",
        "script --json --inline",
        "archive -o /dev/null",
        "annotate",
    ];
    static INPUT: LazyLock<File> =
        LazyLock::new(|| memfd_create("recording", MemfdFlags::CLOEXEC).unwrap().into());
    static PARSED: LazyLock<[ArgMatches; 6]> = LazyLock::new(|| {
        let root = MACHINE.path().display();
        let input = INPUT.as_raw_fd();
        let flags = format!("-i /proc/self/fd/{input} --symfs {root} --kallsyms {root}/kallsyms");
        let line = |command| format!("recorder {command} {flags}");
        COMMANDS.map(|command| Command::command().get_matches_from(line(command).split(' ')))
    });
    INPUT.set_len(0).and_then(|()| INPUT.write_all_at(bytes, 0)).unwrap();
    // Stop at the first failure, since the other commands would fail in the same way.
    let _ = PARSED.iter().try_for_each(|command| dispatch(command).map(drop));
}

/// Reads an ELF file in every way that a sample in it can require. The same file serves as its
/// `.dwo` and its `.dwp`.
pub fn binary(bytes: &[u8]) {
    const MAX_PLACES: usize = 48;
    let root = MACHINE.path().join(format!("{:?}", std::thread::current().id()));
    if fs::create_dir(&root).is_ok() {
        ["app.dwo", "app.dwp"].iter().try_for_each(|name| symlink("app", root.join(name))).unwrap();
    }
    fs::write(root.join("app"), bytes).unwrap();
    let mut symbols = Symbols::new(SymbolSources { symfs: Some(root), ..SymbolSources::default() });
    let origin = Origin::File { inode: None };
    let dso =
        symbols.register(Description { path: b"/app".into(), origin, build_id: None }, None, 0);
    let mut offsets = Vec::new();
    let _ = symbols.for_each_symbol(dso, |range, name| {
        if offsets.len() < MAX_PLACES && !spellings(name).is_empty() {
            offsets.extend([range.start, range.start.midpoint(range.end)]);
        }
    });
    offsets.extend((0..bytes.len() as u64).step_by(1 + bytes.len() / 16));
    for place in offsets.into_iter().map(|offset| Place { dso, offset }) {
        for symbol in symbols.symbols_at(place).unwrap_or_default().into_iter().take(2) {
            let _ = (symbols.name(symbol), symbols.code_of(symbol));
        }
        let _ = (symbols.symbol_at(place), symbols.line_at(place), symbols.scopes_at(place));
        let _ = (symbols.nameless_function_at(place), symbols.follows_call(place));
        let _ =
            [false, true].map(|is_interrupted| unwind::is_entry(&symbols, place, is_interrupted));
    }
    _ = symbols.inlined(dso, &["poke"], |name| name.starts_with(b"poke").then_some(()));
    if let Some(binary) =
        Image::from_bytes(bytes.into()).and_then(|it| SiteFinder::of_images(it, None))
    {
        let _ = (binary.markers(), binary.call_boundaries("main"), binary.catch_sites());
        let label: Label = "x=str(current->customer->name)".parse().unwrap();
        let variables = &binary.variables();
        let _ = (
            label.form.map(|it| crate::label::compile(&it, variables)),
            crate::label::go::recipe(variables),
        );
    }
    if let Some(debug) = Image::from_bytes(bytes.into()).map(Image::into_stand_in) {
        let _ = debug.address_of(0x1000).and_then(|address| debug.offset_of(address));
    }
}

/// Reads a JIT map, and the same text as kallsyms.
pub fn text_table(bytes: &[u8]) {
    let root = MACHINE.path().join(format!("{:?}-text", std::thread::current().id()));
    let path = root.join("tmp/perf-1.map");
    fs::create_dir_all(root.join("tmp")).and_then(|()| fs::write(&path, bytes)).unwrap();
    let mut symbols = Symbols::new(SymbolSources {
        symfs: Some(root),
        kallsyms: Some(path),
        ..SymbolSources::default()
    });
    for origin in [Origin::Jit(Pid(1)), Origin::Kernel] {
        let dso =
            symbols.register(Description { path: Vec::new(), origin, build_id: None }, None, 0);
        let mut starts = Vec::new();
        let _ = symbols.for_each_symbol(dso, |range, _| {
            if !range.is_empty() {
                starts.push(range.start);
            }
        });
        for offset in starts {
            let symbol = symbols.symbol_at(Place { dso, offset }).unwrap();
            assert!(
                symbol.range().contains(&offset) && !spellings(symbols.raw_name(symbol)).is_empty()
            );
        }
    }
}

/// Reads a jitdump file, and follows its functions through time.
pub fn jitdump(bytes: &[u8]) {
    let root = MACHINE.path().join(format!("{:?}-dump", std::thread::current().id()));
    fs::create_dir_all(&root).and_then(|()| fs::write(root.join("jit-1.dump"), bytes)).unwrap();
    let mut symbols = Symbols::new(SymbolSources { symfs: Some(root), ..SymbolSources::default() });
    symbols.jit_options.monotonic_start = Some(0);
    let description = Description { path: Vec::new(), origin: Origin::Jit(Pid(1)), build_id: None };
    let dso = symbols.register(description, None, 0);
    symbols.set_compiler(
        dso,
        &Compiler { dump: Some(b"/jit-1.dump"[..].into()), ..Compiler::default() },
    );
    while let Some((reuse, _)) = symbols.take_reuse_by(u64::MAX) {
        let (_, place) = symbols.places_by_era(dso, reuse.start, reuse.era).next().unwrap();
        let symbol = symbols.symbol_at(place).unwrap();
        assert!(symbol.range().contains(&place.offset));
        spellings(symbols.raw_name(symbol));
    }
}

/// Compiles a filter, and uses it in each way that the recorder does.
pub fn filter(bytes: &[u8]) {
    static SCOPE: LazyLock<FakeEnvironment> =
        LazyLock::new(|| FakeEnvironment(Tracepoint::parse("demo", FORMAT.as_bytes(), false)));
    let filter = match Filter::new(&[String::from_utf8_lossy(bytes).into_owned()], &*SCOPE) {
        Ok(filter) => filter,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    filter.program().evaluate(&Values::default());
    filter.needs().for_each(drop);
    for clause in &filter.clauses {
        let _ = (clause.parsed(), clause.for_event_filter());
    }
    for (_, predicate) in filter.facts() {
        let _ = match predicate {
            Predicate::Name(_, pattern) => pattern.matches(bytes),
            Predicate::Field(field, test) => field.value(RAW).is_some_and(|it| test.holds(it)),
            _ => false,
        };
    }
}

/// Parses the value of `--label`, and compiles it for a tracepoint.
pub fn label(bytes: &[u8]) {
    static TRACEPOINT: LazyLock<Tracepoint> =
        LazyLock::new(|| Tracepoint::parse("demo", FORMAT.as_bytes(), false).unwrap());
    match String::from_utf8_lossy(bytes).parse::<Label>() {
        Ok(label) => {
            label.form.iter().for_each(|it| drop(Arguments::Tracepoint(&TRACEPOINT).compile(it)));
        }
        Err(error) => assert!(!error.is_empty()),
    }
}

/// Parses the value of `-e`.
pub fn events(bytes: &[u8]) {
    let pmus = Pmus { root: MACHINE.path().join("pmus") };
    if let Ok(groups) = events::parse(&String::from_utf8_lossy(bytes), &pmus) {
        assert!(!groups.is_empty() && groups.iter().all(|group| !group.is_empty()));
    }
}

/// Parses the bytes before the first NUL as a tracefs format file, and uses it to print the rest as
/// raw data.
pub fn tracepoint(bytes: &[u8]) {
    let end = memchr::memchr(0, bytes);
    let (text, raw) = end.map_or((bytes, RAW), |end| (&bytes[..end], &bytes[end + 1..]));
    let Some(tracepoint) = Tracepoint::parse("demo", text, bytes.len() % 2 == 1) else { return };
    let section = tracing::encode_section(&Preamble::default(), &[&tracepoint]);
    assert_eq!(tracing::decode_section(&section).len(), 1);
    let printer = TracePrinter::new(tracepoint);
    printer.text(raw, &FakeEnvironment(None));
    printer.values(raw).for_each(|(field, _)| field.elements(raw).for_each(drop));
}

/// Scans BTF for a function and for struct members.
pub fn btf(bytes: &[u8]) {
    if let Some(btf) = Btf::parse(bytes) {
        let _ = (btf.function_id("f"), btf.offset("outer", "a"), btf.offset("outer", "b"));
    }
}

/// Reads the bytes as the memory of each runtime.
pub fn runtime(bytes: &[u8]) {
    crate::interpreter::fake::read_as_each_runtime(&crate::interpreter::fake::FakeMemory(
        bytes.into(),
    ));
}

/// A fake environment for compiling filters and for printing tracepoints.
struct FakeEnvironment(Option<Tracepoint>);

impl FilterContext for FakeEnvironment {
    fn cgroup(&self, path: &str) -> Result<String, String> {
        if path.starts_with('/') { Ok(path.into()) } else { Err("no such cgroup".into()) }
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        self.0.as_ref()
    }
}

impl KernelLookup for FakeEnvironment {
    fn function(&self, address: u64) -> Option<(Cow<'_, [u8]>, u64)> {
        (address >> 63 == 1).then_some((Cow::Borrowed(b"work"), address & 0xff))
    }

    fn constant_string(&self, address: u64) -> Option<&[u8]> {
        (address & 1 == 1).then_some(b"constant")
    }
}

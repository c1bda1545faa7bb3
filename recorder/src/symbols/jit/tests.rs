//! Tests of reading maps and dumps as they change, and of the memory budgets.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::synthetic::Dump;

struct Process {
    directory: TempDir,
    compiler: Compiler,
    jit_options: JitOptions,
    names: JitNames,
}

struct Directory(PathBuf);

impl Finder for Directory {
    fn map(&self) -> Result<Option<File>, Rejection> {
        Ok(File::open(self.0.join("map")).ok())
    }

    fn dump(&self, _: &[u8]) -> Result<Option<File>, Rejection> {
        Ok(File::open(self.0.join("dump")).ok())
    }
}

impl Process {
    fn new(compiler: Compiler, jit_options: JitOptions) -> Self {
        let names = JitNames::new(Budgets::while_recording());
        Self { directory: TempDir::new().unwrap(), compiler, jit_options, names }
    }

    fn within(self, budgets: &Budgets) -> Self {
        Self { names: JitNames::new(budgets.clone()), ..self }
    }

    /// The name that a sample at `address` gets, after the files were read again for its page.
    fn sampled_name(&mut self, address: u64) -> &str {
        self.names.store.note_unnamed(address);
        self.poll();
        let store = &self.names.store;
        store.table.name_at(address, store.latest_era(address).unwrap_or(0))
    }

    fn with_dump(monotonic_start: Option<u64>) -> Self {
        let compiler = Compiler { dump: Some(b"dump"[..].into()), ..Compiler::default() };
        Self::new(compiler, JitOptions { monotonic_start, ..JitOptions::default() })
    }

    fn timed(runtime: Runtime) -> Self {
        let jit_options = JitOptions { clock: Some(Clock::MONOTONIC), ..JitOptions::default() };
        Self::new(Compiler { runtime: Some(runtime), ..Compiler::default() }, jit_options)
    }

    /// Writes a file and reads it. Returns whether anything was new.
    fn write(&mut self, name: &str, bytes: impl AsRef<[u8]>) -> bool {
        fs::write(self.directory.path().join(name), bytes).unwrap();
        self.poll()
    }

    fn poll(&mut self) -> bool {
        let directory = Directory(self.directory.path().into());
        self.names.read_new(&self.compiler, &self.jit_options, Some(&directory))
    }

    fn names_in(&self, era: Era) -> String {
        [0x10, 0x20].map(|address| self.names.store.table.name_at(address, era)).join(", ")
    }
}

#[test]
fn a_later_line_wins_where_it_overlaps_and_only_there() {
    let mut process = Process::new(Compiler::default(), JitOptions::default());
    process
        .write("map", "13c 8 old\njunk\n0X100  0x100 Lazy: f a.js:1\n180 10 inner\n1a0 0 empty\n");
    let table = &process.names.store.table;
    let names = [0xff, 0x140, 0x185, 0x1a0].map(|address| table.name_at(address, 0));
    assert_eq!(names, ["-", "Lazy: f a.js:1", "inner", "Lazy: f a.js:1"]);
    assert_eq!(table.pieces.at(0x1a0).unwrap().1.range, 0x100..0x200);
}

#[test]
fn a_map_is_followed_as_it_is_made_added_to_rewritten_and_deleted() {
    let mut process = Process::new(Compiler::default(), JitOptions::default());
    let mut follow = |text: Option<&str>| {
        let path = process.directory.path().join("map");
        let _ = text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text));
        (process.poll(), process.names_in(0))
    };
    assert_eq!(follow(None), (false, "-, -".into()));
    assert_eq!(follow(Some("10 8 f\n20 8 lo")), (true, "f, lo".into()));
    assert_eq!(follow(Some("10 8 f\n20 8 long\n")), (true, "f, long".into()));
    assert_eq!(follow(Some("10 8 f\n20 8 long\n")), (false, "f, long".into()));
    assert_eq!(follow(Some("20 8 a longer one than before\n")).1, "-, a longer one than before");
    assert_eq!(follow(None), (false, "-, a longer one than before".into()));
    assert_eq!(follow(Some("10 8 again\n")), (true, "again, -".into()));
}

#[test]
fn a_new_line_of_a_timed_map_applies_from_the_previous_poll() {
    let mut node = Process::timed(Runtime::Node);
    node.write("map", "10 8 JS:~f a:1\n20 8 JS:*g");
    assert_eq!(node.names_in(0), "f a:1, -");
    let before = Clock::MONOTONIC.now_ns();
    node.poll();
    let after = Clock::MONOTONIC.now_ns();
    node.write("map", "10 8 JS:~f a:1\n20 8 JS:*g a:2\n10 8 JS:*h a:3\n");
    assert_eq!([node.names_in(0), node.names_in(1)], ["f a:1, g a:2", "h a:3, -"]);
    let [reuse] = node.names.store.table.reuses[..] else { panic!() };
    assert!((before..=after).contains(&reuse.time));
}

#[test]
fn a_new_entry_of_a_jvms_map_applies_from_the_previous_map() {
    let mut java = Process::timed(Runtime::Java);
    java.write("map", "10 8 f\n20 8 g\n");
    let after_first = Clock::MONOTONIC.now_ns();
    java.poll();
    java.write("map", "10 8 other\n");
    assert_eq!([java.names_in(0), java.names_in(1)], ["f, g", "other, -"]);
    assert!(matches!(java.names.store.table.reuses[..], [reuse] if reuse.time <= after_first));
}

#[test]
fn a_dump_is_read_a_whole_record_at_a_time_in_either_byte_order() {
    for is_big_endian in [false, true] {
        let mut dump = Dump::new(is_big_endian, 0);
        dump.load(5, 0x10, 8, "old").load(6, 0x10, 8, "f").record(2, 101, b"lines");
        dump.load(110, 0x20, 30_000, "g").move_code(120, 0x10, 0x20, 8).load(130, 0x10, 8, "h");
        let mut process = Process::with_dump(Some(100));
        for len in (0..dump.bytes.len()).step_by(97).chain([dump.bytes.len()]) {
            process.write("dump", &dump.bytes[..len]);
        }
        assert_eq!([process.names_in(0), process.names_in(1)], ["f, g", "h, f"]);
        let reuse = |time, start| Reuse { time, start, end: start + 8, era: 1 };
        assert_eq!(process.names.store.table.reuses, [reuse(120, 0x20), reuse(130, 0x10)]);
        assert!(!process.poll());
    }
}

#[test]
fn without_a_common_clock_the_later_function_wins() {
    for (flags, start) in [(1, Some(0)), (0, None)] {
        let mut process = Process::with_dump(start);
        process.write(
            "dump",
            &Dump::new(false, flags).load(1, 0x10, 8, "f").load(2, 0x10, 8, "g").bytes,
        );
        assert_eq!(process.names_in(0), "g, -");
        assert!(
            process.names.has_unusable_times(&process.jit_options)
                && process.names.store.table.reuses.is_empty()
        );
    }
}

#[test]
fn a_map_names_only_what_the_dump_lacks() {
    let mut process = Process::with_dump(Some(0));
    process.write("dump", &Dump::new(false, 0).load(1, 0x10, 8, "f").bytes);
    process.write("map", "10 8 later\n20 8 g\n");
    assert_eq!(process.names_in(0), "f, g");
}

#[test]
fn only_a_file_named_for_a_pid_is_a_dump() {
    let paths = ["/tmp/jit-12.dump", "/tmp/jit-.dump", "/tmp/jit-1x.dump", "/jit-1.dump/x"];
    assert_eq!(paths.map(|path| is_dump(path.as_bytes())), [true, false, false, false]);
}

/// A map with a function of 0x100 bytes for each number, at the address `number * 0x100`.
fn long_map(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{:x} 100 f{number}\n", number << 8)).collect()
}

#[test]
fn maps_beyond_the_budget_keep_only_their_sampled_pages() {
    let budgets = Budgets::new(400_000, 100_000);
    let new = || Process::new(Compiler::default(), JitOptions::default()).within(&budgets);
    let mut processes = [(); 3].map(|()| new());
    for process in &mut processes {
        process.write("map", long_map(0..1000) + "ff00 200 across two pages\n");
        assert_eq!(process.sampled_name(0x2_0080), "f512");
        assert_eq!(process.sampled_name(0x1_0000), "across two pages");
        assert_eq!(process.sampled_name(0xff00), "across two pages");
        assert_eq!(process.sampled_name(0x10_0000), "-");
    }
    assert_eq!(processes.each_ref().map(|it| it.names.store.is_whole()), [true, false, false]);
    let [first, mut second, _] = processes;
    assert!(second.names.store.table.bytes() < 10_000);
    second.write("map", long_map(0..1000) + "ff00 200 across two pages\n20000 100 later\n");
    assert_eq!(second.sampled_name(0x2_0080), "later");

    drop(first);
    let mut next = new();
    next.write("map", long_map(0..1000));
    assert!(next.names.store.is_whole());
}

#[test]
fn sampled_pages_that_are_too_large_themselves_have_no_names_rather_than_outdated_ones() {
    let budgets = Budgets::new(10_000, 10_000);
    let mut process = Process::new(Compiler::default(), JitOptions::default()).within(&budgets);
    process.write("map", "10 8 old\n".repeat(1000) + "10 8 new\n");
    assert_eq!(process.sampled_name(0x10), "-");
}

#[test]
fn a_dump_that_outgrows_the_budget_continues_in_a_new_era() {
    let mut process = Process::with_dump(Some(0)).within(&Budgets::new(10_000, 100_000));
    let mut dump = Dump::new(false, 0);
    process.write("dump", &dump.load(1, 0x10, 8, "f").load(2, 0x10, 8, "g").bytes);
    process.names.store.table.reuses.clear();
    (1..100).for_each(|page| _ = dump.load(3, page << 12, 8, "filler"));
    process.write("dump", &dump.load(4, 0x10, 8, "h").move_code(5, 0x10, 0x20, 8).bytes);
    assert_eq!(process.sampled_name(0x10), "h");
    assert_eq!(process.names_in(2), "h, h");
    let reuses = &process.names.store.table.reuses;
    assert!(!reuses.is_empty() && reuses.iter().all(|it| (it.era, it.time) == (2, 2)));
}

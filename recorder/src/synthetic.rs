//! Synthetic records, ELF files and jitdump files for unit tests, which then need neither root nor
//! a kernel.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytes::{BufMut, BytesMut};

use crate::format::attr::{Attr, Flags, SampleType, pmu};
use crate::format::events::Event;
use crate::format::features::Feature;
use crate::format::note::{FORMAT_VERSION, Note};
use crate::format::record::{Kind, Mode, put_record};
use crate::format::sample::marker;
use crate::format::side_band::{BuildId, Comm, Encoder, FileIdentity, Mmap, Task, map_bits};
use crate::format::{Header, LiveStream, Pid, Tid};
use crate::machine::Machine;
use crate::pipeline::{Config, Pipeline};
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::symbols::SymbolSources;

/// Above any pid that the kernel gives out, so that /proc knows none of these processes.
pub const FIRST_PID: i32 = 1 << 23;
pub const MAPPING_BYTES: u64 = 0x1000;
/// The offsets at which the two functions of a [`binary`] start.
pub const FUNCTIONS: [u64; 2] = [0x400, 0x500];
const PAGE_FAULTS: u64 = 2;
const FUNCTION_BYTES: u64 = 0x100;

/// Builds a recording with one event, record by record. Each record gets a later time than the one
/// before.
pub struct Script {
    pub header: Header,
    pub out: BytesMut,
    pub time: u64,
    /// The cgroup id for the samples that are written next.
    pub cgroup: u64,
}

impl Default for Script {
    /// The recording's clock is the wall clock.
    fn default() -> Self {
        use SampleType as T;
        let attr = Attr {
            period_or_freq: 1,
            sample_type: T::IDENTIFIER | T::IP | T::TID | T::TIME | T::CALLCHAIN | T::CGROUP,
            flags: Flags::SAMPLE_ID_ALL,
            max_stack: 8,
            ..Attr::new(pmu::SOFTWARE, PAGE_FAULTS)
        };
        let mut header = Header::default();
        header.events.push(Event::unnamed(attr, vec![1])).unwrap();
        header.features.opaque.insert(Feature::CLOCK_DATA, vec![0; 24]);
        let mut out = BytesMut::new();
        Note::Begin { version: FORMAT_VERSION }.put(&mut out);
        Self { header, out, time: 1, cgroup: 1 }
    }
}

impl Script {
    /// Sets the time of the next record.
    pub fn at(&mut self, time: u64) -> &mut Self {
        self.time = time - 1;
        self
    }

    pub fn take(&mut self) -> BytesMut {
        self.out.split()
    }

    pub fn encoder(&mut self) -> Encoder<'_> {
        self.time += 1;
        let event = &self.header.events[0];
        Encoder { out: &mut self.out, attr: &event.attr, trailer: event.trailer(self.time) }
    }

    /// Writes a COMM record for the process's main thread.
    pub fn rename(&mut self, pid: i32, name: &str, exec: bool) -> &mut Self {
        self.encoder().comm(&Comm { pid: Pid(pid), tid: Tid(pid), name: name.as_bytes(), exec });
        self
    }

    pub fn fork(&mut self, parent: i32, child: i32) -> &mut Self {
        let (parent_pid, parent_tid) = (Pid(parent), Tid(parent));
        let task =
            Task { pid: Pid(child), tid: Tid(child), parent_pid, parent_tid, synthesized: false };
        self.encoder().fork(&task);
        self
    }

    pub fn exit(&mut self, pid: i32) -> &mut Self {
        let start = self.out.len();
        self.fork(pid, pid);
        self.out[start..][..4].copy_from_slice(&Kind::EXIT.0.to_le_bytes());
        self
    }

    pub fn map(
        &mut self,
        pid: i32,
        start: u64,
        path: impl AsRef<Path>,
        identity: FileIdentity,
    ) -> &mut Self {
        self.encoder().mmap(&Mmap {
            mode: Mode::User,
            pid: Pid(pid),
            tid: Tid(pid),
            start,
            len: MAPPING_BYTES,
            file_offset: 0,
            identity,
            protection: map_bits::READ | map_bits::EXECUTE,
            flags: map_bits::PRIVATE,
            path: path.as_ref().as_os_str().as_encoded_bytes(),
        });
        self
    }

    pub fn lose_records(&mut self) -> &mut Self {
        self.encoder().lost_side_band(1);
        self
    }

    pub fn mark_described(&mut self, pid: i32, since: u64) -> &mut Self {
        self.time += 1;
        Note::Described { pid: Pid(pid), since, time: self.time }.put(&mut self.out);
        self
    }

    /// Writes a user-mode sample. `stack` is leaf first.
    pub fn sample(&mut self, pid: i32, stack: &[u64]) -> &mut Self {
        self.time += 1;
        put_record(&mut self.out, Kind::SAMPLE, Mode::User as u16, |out| {
            let task = pid as u64 | (pid as u64) << 32;
            let head = [1, stack[0], task, self.time, 1 + stack.len() as u64, marker::USER];
            head.iter().chain(stack).chain([&self.cgroup]).for_each(|&word| out.put_u64_le(word));
        });
        self
    }
}

/// A profile with one sample for each stack. A stack lists indexes into `functions`, root first.
pub fn profile_of(functions: &[&str], stacks: &[Vec<usize>]) -> Profile {
    let directory = tempfile::tempdir().unwrap();
    let mut script = Script::default();
    script.header.events = Default::default();
    let attr = Attr { max_stack: u16::MAX, ..Script::default().header.events[0].attr };
    script.header.events.push(Event::unnamed(attr, vec![1])).unwrap();
    script.rename(FIRST_PID, "app", true);
    let start_of = |function: usize| (1 + function as u64) * MAPPING_BYTES;
    for (index, name) in functions.iter().enumerate() {
        let path = directory.path().join(index.to_string());
        let identity = build(index as u32);
        binary(&path, [name, "unused"], identity);
        script.map(FIRST_PID, start_of(index), path, identity);
    }
    for stack in stacks {
        let addresses = stack.iter().rev().map(|&function| start_of(function) + FUNCTIONS[0]);
        script.sample(FIRST_PID, &Vec::from_iter(addresses));
    }
    let collector = Collector::new(Breakdown { comm: true, stack: true, ..Breakdown::default() });
    let machine = Machine::recorded(SymbolSources::default());
    let mut pipeline = Pipeline::new(machine, Config::default(), collector);
    let mut stream = LiveStream::new(script.header.clone());
    stream.feed(&script.out, &mut pipeline).unwrap();
    stream.release(u64::MAX, &mut pipeline).unwrap();
    pipeline.consumer.finish(pipeline.machine)
}

/// The identity of a file whose build id is derived from `number`.
pub fn build(number: u32) -> FileIdentity {
    FileIdentity::Build(BuildId::new(&(number + 1).to_le_bytes()).unwrap())
}

pub fn inode_of(path: &Path) -> FileIdentity {
    let file = path.metadata().unwrap();
    let (major, minor) = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    FileIdentity::Inode { major, minor, inode: file.ino(), generation: 0 }
}

/// Writes an ELF file with these two functions. An existing file is overwritten and keeps its
/// inode.
pub fn binary(path: &Path, functions: [&str; 2], identity: FileIdentity) {
    binary_with(path, functions, identity, Tables::None);
}

/// Which unwind tables a binary gets. In them, the first function has no frame, and the second has
/// a frame pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tables {
    None,
    X86_64,
    Aarch64,
}

fn debug_frame(tables: Tables) -> Vec<u8> {
    // `common` is the return address register and the rules at a function's entry. `framed` is the
    // rules once a frame is set up.
    let (common, framed): (&[u8], &[u8]) = match tables {
        Tables::None => return Vec::new(),
        Tables::X86_64 => (&[16, 0x0c, 7, 8, 0x90, 1], &[0x0c, 6, 16, 0x86, 2]),
        Tables::Aarch64 => (&[30, 0x0c, 31, 0], &[0x0c, 29, 16, 0x9d, 2, 0x9e, 1]),
    };
    let function = |start: u64, rules| {
        [&[0; 4], &start.to_le_bytes()[..], &FUNCTION_BYTES.to_le_bytes(), rules].concat()
    };
    let entries = [
        [b"\xff\xff\xff\xff\x01\0\x01\x78", common].concat(),
        function(FUNCTIONS[0], &[]),
        function(FUNCTIONS[1], framed),
    ];
    entries
        .iter()
        .flat_map(|entry| [&(entry.len() as u32).to_le_bytes(), &entry[..]].concat())
        .collect()
}

pub fn binary_with(path: &Path, functions: [&str; 2], identity: FileIdentity, tables: Tables) {
    const FRAMES: u64 = 0x200;
    const NOTE: u64 = 0x100;
    const SYMBOLS: u64 = 0x600;
    const STRINGS: u64 = 0x700;
    const SECTIONS: u64 = 0x800;
    let strings = format!("\0.symtab\0.debug_frame\0{}\0{}\0", functions[0], functions[1]);
    let mut file = vec![0; 0xa00];
    let frames = debug_frame(tables);
    let mut put = |at: u64, words: &[u64]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        file[at as usize..][..bytes.len()].copy_from_slice(&bytes);
    };
    // A shared object for x86-64, with one segment and six sections.
    put(0, &[0x0001_0102_464c_457f, 0, 1 << 32 | 62 << 16 | 3, 0, 64, SECTIONS]);
    put(48, &[56 << 48 | 64 << 32, 3 << 48 | 6 << 32 | 64 << 16 | 1]);
    put(64, &[5 << 32 | 1, 0, 0, 0, MAPPING_BYTES, MAPPING_BYTES, MAPPING_BYTES]);
    // Each section's name and type, flags, address, offset, size, link, alignment and entry size.
    put(SECTIONS + 64, &[1 << 32, 6, FUNCTIONS[0], FUNCTIONS[0], 2 * FUNCTION_BYTES, 0, 1, 0]);
    put(SECTIONS + 128, &[2 << 32 | 1, 0, 0, SYMBOLS, 72, 1 << 32 | 3, 8, 24]);
    put(SECTIONS + 192, &[3 << 32, 0, 0, STRINGS, strings.len() as u64, 0, 1, 0]);
    put(SECTIONS + 320, &[1 << 32 | 9, 0, 0, FRAMES, frames.len() as u64, 0, 1, 0]);
    if let Some(id) = identity.build_id() {
        put(SECTIONS + 256, &[7 << 32, 2, NOTE, NOTE, 20, 0, 4, 0]);
        let id = u32::from_le_bytes(id.bytes().try_into().unwrap());
        put(NOTE, &[4 << 32 | 4, u64::from_le_bytes(*b"\x03\0\0\0GNU\0"), id.into()]);
    }
    for (index, name) in [22, 23 + functions[0].len() as u64].into_iter().enumerate() {
        let global_function = 1 << 48 | 0x12 << 32 | name;
        put(
            SYMBOLS + 24 * (1 + index as u64),
            &[global_function, FUNCTIONS[index], FUNCTION_BYTES],
        );
    }
    file[STRINGS as usize..][..strings.len()].copy_from_slice(strings.as_bytes());
    file[FRAMES as usize..][..frames.len()].copy_from_slice(&frames);
    fs::write(path, file).unwrap();
}

/// A jitdump file.
pub struct Dump {
    pub bytes: Vec<u8>,
    is_big_endian: bool,
}

impl Dump {
    pub fn new(is_big_endian: bool, flags: u64) -> Self {
        let mut dump = Self { bytes: Vec::new(), is_big_endian };
        dump.bytes =
            [dump.numbers(4, &[0x4A69_5444, 1, 40, 62, 0, 1]), dump.numbers(8, &[0, flags])]
                .concat();
        dump
    }

    fn numbers(&self, width: usize, values: &[u64]) -> Vec<u8> {
        let mut out = Vec::new();
        let put = if self.is_big_endian { Vec::put_uint } else { Vec::put_uint_le };
        for &value in values {
            put(&mut out, value, width);
        }
        out
    }

    pub fn record(&mut self, kind: u64, time: u64, body: &[u8]) -> &mut Self {
        let head = [self.numbers(4, &[kind, 16 + body.len() as u64]), self.numbers(8, &[time])];
        self.bytes.extend([&head.concat(), body].concat());
        self
    }

    /// Adds a JIT_CODE_LOAD record.
    pub fn load(&mut self, time: u64, address: u64, len: u64, name: &str) -> &mut Self {
        let numbers = self.numbers(8, &[0, address, address, len, 0]);
        self.record(0, time, &[&numbers, name.as_bytes(), &vec![0; 1 + len as usize]].concat())
    }

    /// Adds a JIT_CODE_MOVE record.
    pub fn move_code(&mut self, time: u64, from: u64, to: u64, len: u64) -> &mut Self {
        self.record(1, time, &self.numbers(8, &[0, to, from, to, len, 0]))
    }
}

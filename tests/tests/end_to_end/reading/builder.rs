//! Builds synthetic recordings, of kinds that no tool on this host would write.

use std::fs;

use recorder_tests::perf_data::{field, kind};
use recorder_tests::sandbox::Sandbox;

pub const PID: u32 = 100;
pub const KERNEL_FRAMES: u64 = -128i64 as u64;
pub const USER_FRAMES: u64 = -512i64 as u64;
pub const KERNEL_TEXT: u64 = 0xffff_ffff_8100_0000;
pub const SECOND: u64 = 1_000_000_000;

pub const HOSTNAME: u8 = 3;
pub const OS_RELEASE: u8 = 4;
pub const ARCH: u8 = 6;

/// The flags that symbolize the addresses of [`Recording::with_names`].
pub const NAMES: &str = "--symfs . --kallsyms kallsyms";
pub const MAIN: u64 = 0x1000;
pub const WORK: u64 = 0x1100;
pub const LEAF: u64 = 0x1200;

/// A buffer that encodes numbers in a chosen byte order.
#[derive(Clone, Default)]
pub struct Bytes {
    pub big_endian: bool,
    pub bytes: Vec<u8>,
}

impl Bytes {
    pub fn number(mut self, width: usize, value: u64) -> Self {
        match self.big_endian {
            true => self.bytes.extend(&value.to_be_bytes()[8 - width..]),
            false => self.bytes.extend(&value.to_le_bytes()[..width]),
        }
        self
    }

    pub fn words(self, values: &[u64]) -> Self {
        values.iter().fold(self, |bytes, &value| bytes.number(8, value))
    }

    pub fn pair(self, first: u32, second: u32) -> Self {
        self.number(4, first.into()).number(4, second.into())
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    /// Appends a string with its NUL terminator, padded to a multiple of 8 bytes.
    pub fn text(self, text: &[u8]) -> Self {
        self.raw(text).raw(&[0; 8][text.len() % 8..])
    }
}

/// A software event. Its id is its index plus one.
#[derive(Clone, Copy, Default)]
pub struct Event {
    pub config: u64,
    /// Further `sample_type` bits. Their values go in the `counters` or the `tail` of a [`Sample`].
    pub more_fields: u64,
    pub read_format: u64,
    pub flags: u64,
    pub registers: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Sample<'a> {
    pub event: u64,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: u32,
    pub period: u64,
    pub counters: &'a [u64],
    /// The call chain, leaf first. `USER_FRAMES` is prepended unless it starts with
    /// `KERNEL_FRAMES`.
    pub stack: &'a [u64],
    pub tail: &'a [u8],
}

impl<'a> Sample<'a> {
    pub fn at(time: u64, stack: &'a [u64]) -> Self {
        Self { pid: PID, tid: PID, time, period: 1, stack, ..Self::default() }
    }
}

pub struct Recording {
    pub big_endian: bool,
    pub old_magic: bool,
    pub attr_size: usize,
    /// The width in bytes of the producer's `long`, which the feature bitmap is made of.
    pub long_size: usize,
    pub events: Vec<Event>,
    /// Each feature's bit and text, in the order of the bits.
    pub features: Vec<(u8, &'static str)>,
    pub data: Vec<u8>,
}

impl Default for Recording {
    fn default() -> Self {
        Self {
            big_endian: false,
            old_magic: false,
            attr_size: 128,
            long_size: 8,
            events: vec![Event::default()],
            features: vec![(HOSTNAME, "made-up"), (ARCH, "x86_64")],
            data: Vec::new(),
        }
    }
}

impl Recording {
    /// Adds the process `app` and a kernel, whose functions have symbols with the flags [`NAMES`].
    pub fn with_names(mut self, sandbox: &Sandbox) -> Self {
        fs::create_dir_all(sandbox.path("tmp")).unwrap();
        let functions = "1000 100 main\n1100 100 work\n1200 100 leaf\n";
        fs::write(sandbox.path(&format!("tmp/perf-{PID}.map")), functions).unwrap();
        // This kallsyms is as if from another boot: the recorded kernel was loaded 16 MiB lower.
        let kallsyms = "ffffffff82000000 T _text\nffffffff82000100 T handle_fault\n\
            ffffffff82000200 T _etext\nffffffffc0000000 t read_block\t[disk]\n";
        fs::write(sandbox.path("kallsyms"), kallsyms).unwrap();
        self.kernel_map(KERNEL_TEXT, KERNEL_TEXT, b"[kernel.kallsyms]_text");
        self.kernel_map(0xffff_ffff_c000_0000, 0, b"/lib/modules/disk.ko");
        self.comm(0, PID, b"app");
        self.map(0, PID, MAIN..0x2000, b"//anon");
        self
    }

    pub fn bytes(&self) -> Bytes {
        Bytes { big_endian: self.big_endian, bytes: Vec::new() }
    }

    fn framed(&self, kind: u32, misc: u64, body: &Bytes) -> Vec<u8> {
        let size = 8 + body.bytes.len() as u64;
        self.bytes().number(4, kind.into()).number(2, misc).number(2, size).raw(&body.bytes).bytes
    }

    pub fn record(&mut self, kind: u32, misc: u64, body: &Bytes) {
        self.data.extend(self.framed(kind, misc, body));
    }

    /// Appends a side-band record, with its `sample_id` trailer.
    pub fn side_band(&mut self, kind: u32, misc: u64, time: u64, tid: u32, body: Bytes) {
        self.record(kind, misc, &body.pair(tid, tid).words(&[time, 0, 1]));
    }

    pub fn end_round(&mut self) {
        self.record(68, 0, &self.bytes());
    }

    pub fn comm(&mut self, time: u64, pid: u32, name: &[u8]) {
        self.side_band(kind::COMM, 0, time, pid, self.bytes().pair(pid, pid).text(name));
    }

    pub fn fork(&mut self, time: u64, pid: u32, tid: u32) {
        let body = self.bytes().pair(pid, PID).pair(tid, PID).words(&[time]);
        self.side_band(7, 0, time, PID, body);
    }

    /// Maps a file from its start.
    pub fn map(&mut self, time: u64, pid: u32, range: std::ops::Range<u64>, path: &[u8]) {
        let place = [range.start, range.end - range.start, 0, 0, 0, 0];
        let body = self.bytes().pair(pid, pid).words(&place).pair(5, 2).text(path);
        self.side_band(kind::MMAP2, 2, time, pid, body);
    }

    fn kernel_map(&mut self, start: u64, anchor: u64, name: &[u8]) {
        let body = self.bytes().pair(u32::MAX, 0).words(&[start, 0x1000, anchor]).text(name);
        self.side_band(kind::MMAP, 1, 0, 0, body);
    }

    pub fn sample(&mut self, sample: Sample) {
        let Sample { event, pid, tid, time, cpu, period, counters, stack, tail } = sample;
        let in_kernel = stack[0] == KERNEL_FRAMES;
        let marker = if in_kernel { &[][..] } else { &[USER_FRAMES] };
        let body = (self.bytes().words(&[event + 1, stack[usize::from(in_kernel)]]))
            .pair(pid, tid)
            .words(&[time])
            .pair(cpu, 0)
            .words(&[period])
            .words(counters)
            .words(&[(marker.len() + stack.len()) as u64])
            .words(marker)
            .words(stack)
            .raw(tail);
        self.record(kind::SAMPLE, if in_kernel { 1 } else { 2 }, &body);
    }

    fn attr(&self, event: &Event) -> Vec<u8> {
        use field::{CALLCHAIN, CPU, IDENTIFIER, IP, PERIOD, TID, TIME};
        const SAMPLE_ID_ALL: u64 = 1 << 18;
        let fields = IDENTIFIER | IP | TID | TIME | CPU | PERIOD | CALLCHAIN | event.more_fields;
        let flags = event.flags | SAMPLE_ID_ALL;
        let flags = if self.big_endian { flags.reverse_bits() } else { flags };
        // The first version of `perf_event_attr` left its size field at zero.
        let declared = if self.attr_size == 64 { 0 } else { self.attr_size as u32 };
        let mut attr = (self.bytes().pair(1, declared))
            .words(&[event.config, 1, fields, event.read_format, flags, 0, 0, 0, 0])
            .words(&[event.registers, 0, event.registers, 0, 0, 0, 0, 0])
            .bytes;
        attr.resize(self.attr_size, 0xee);
        attr
    }

    fn magic(&self) -> Bytes {
        match self.old_magic {
            true => self.bytes().raw(b"PERFFILE"),
            false => self.bytes().words(&[u64::from_le_bytes(*b"PERFILE2")]),
        }
    }

    fn feature(&self, text: &str) -> Vec<u8> {
        let padded = format!("{text:\0<64}");
        self.bytes().number(4, 64).raw(padded.as_bytes()).raw(&[0; 4]).bytes
    }

    pub fn as_file(&self) -> Vec<u8> {
        let (count, entry_size) = (self.events.len() as u64, self.attr_size as u64 + 16);
        let (attrs, data_len) = (104 + 8 * count, self.data.len() as u64);
        let data = attrs + count * entry_size;
        let mut file =
            self.magic().words(&[104, entry_size, attrs, count * entry_size, data, data_len, 0, 0]);
        let long_bits = 8 * self.long_size;
        for index in 0..256 / long_bits {
            let bits = self.features.iter().map(|&(bit, _)| usize::from(bit));
            let long =
                bits.filter(|bit| bit / long_bits == index).map(|bit| 1 << (bit % long_bits));
            file = file.number(self.long_size, long.sum());
        }
        file = file.words(&(1..=count).collect::<Vec<_>>());
        for (index, event) in (0..).zip(&self.events) {
            file = file.raw(&self.attr(event)).words(&[104 + 8 * index, 8]);
        }
        file = file.raw(&self.data);
        let feature_count = self.features.len() as u64;
        for index in 0..feature_count {
            file = file.words(&[data + data_len + 16 * feature_count + 72 * index, 72]);
        }
        self.features.iter().fold(file, |file, (_, text)| file.raw(&self.feature(text))).bytes
    }

    pub fn as_pipe(&self) -> Vec<u8> {
        let mut pipe = self.magic().words(&[16]);
        for (id, event) in (1..).zip(&self.events) {
            pipe = pipe.raw(&self.framed(64, 0, &self.bytes().raw(&self.attr(event)).words(&[id])));
        }
        for &(bit, text) in &self.features {
            let body = self.bytes().words(&[bit.into()]).raw(&self.feature(text));
            pipe = pipe.raw(&self.framed(80, 0, &body));
        }
        pipe.raw(&self.data).bytes
    }

    /// Writes `perf.data`, and the same in pipe mode as `pipe.data`.
    pub fn save(&self, sandbox: &Sandbox) {
        fs::write(sandbox.path("perf.data"), self.as_file()).unwrap();
        fs::write(sandbox.path("pipe.data"), self.as_pipe()).unwrap();
    }
}

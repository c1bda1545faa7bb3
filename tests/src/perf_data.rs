//! A strict little parser for native-endian perf.data files. It panics on anything malformed.

/// `PERF_RECORD_*`
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const CGROUP: u32 = 19;
}

/// `PERF_SAMPLE_*`
pub mod field {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const REGS_USER: u64 = 1 << 12;
    pub const WEIGHT: u64 = 1 << 14;
    pub const DATA_SRC: u64 = 1 << 15;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const TRANSACTION: u64 = 1 << 17;
    pub const REGS_INTR: u64 = 1 << 18;
    pub const PHYS_ADDR: u64 = 1 << 19;
    pub const AUX: u64 = 1 << 20;
    pub const CGROUP: u64 = 1 << 21;
    pub const DATA_PAGE_SIZE: u64 = 1 << 22;
    pub const CODE_PAGE_SIZE: u64 = 1 << 23;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

pub struct PerfData {
    pub events: Vec<Event>,
    /// All records other than samples.
    pub records: Vec<Record>,
    pub samples: Vec<Sample>,
}

/// A `perf_event_attr` and its ids.
#[derive(Debug)]
pub struct Event {
    pub pmu: u32,
    pub config: u64,
    pub period_or_frequency: u64,
    pub sample_type: u64,
    pub uses_frequency: bool,
    pub excludes_user: bool,
    pub excludes_kernel: bool,
    pub precision: u64,
    pub clock: Option<u32>,
    pub ids: Vec<u64>,
    user_registers: u64,
    interrupt_registers: u64,
}

#[derive(Debug)]
pub struct Record {
    pub kind: u32,
    pub misc: u16,
    /// The bytes after the 8-byte record header.
    pub body: Vec<u8>,
}

/// Fields that were not recorded are zero.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The index of its event.
    pub event: usize,
    pub in_kernel: bool,
    pub is_undecided: bool,
    pub id: u64,
    pub ip: u64,
    pub pid: u64,
    pub tid: u64,
    pub time: u64,
    pub addr: u64,
    pub cpu: u64,
    pub period: u64,
    pub callchain: Vec<u64>,
    pub user_registers: Vec<u64>,
    pub weight: u64,
    pub data_source: u64,
    pub transaction: u64,
    pub interrupt_registers: Vec<u64>,
    pub phys_addr: u64,
    pub cgroup: u64,
    pub data_page_size: u64,
    pub code_page_size: u64,
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(bytes[offset..][..8].try_into().unwrap())
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    (0..bytes.len()).step_by(8).map(|offset| word(bytes, offset))
}

/// Returns the section of the file that the `perf_file_section` at the start of `pointer`
/// describes.
fn section<'a>(file: &'a [u8], pointer: &[u8]) -> &'a [u8] {
    &file[word(pointer, 0) as usize..][..word(pointer, 8) as usize]
}

impl PerfData {
    pub fn parse(file: &[u8]) -> Self {
        assert_eq!(&file[..8], b"PERFILE2");
        let attrs = section(file, &file[24..]).chunks(word(file, 16) as usize);
        let events = attrs.map(|attr| Event::parse(file, attr)).collect();
        let mut parsed = Self { events, records: Vec::new(), samples: Vec::new() };
        let mut data = section(file, &file[40..]);
        while !data.is_empty() {
            let header = word(data, 0);
            let (kind, misc, size) =
                (header as u32, (header >> 32) as u16, (header >> 48) as usize);
            // The last record of type 65 (a note) may hold the feature table, which lies beyond the
            // end of the data section.
            if kind == 65 && data.len() == 8 {
                break;
            }
            match kind {
                kind::SAMPLE => parsed.samples.push(parsed.parse_sample(misc, &data[8..size])),
                _ => parsed.records.push(Record { kind, misc, body: data[8..size].to_vec() }),
            }
            data = &data[size..];
        }
        parsed
    }

    pub fn event_with_id(&self, id: u64) -> usize {
        self.events.iter().position(|event| event.ids.contains(&id)).expect("an unlisted id")
    }

    pub fn samples_of(&self, event: usize) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(move |sample| sample.event == event)
    }

    pub fn records_of(&self, kind: u32) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(move |record| record.kind == kind)
    }

    /// The file names of all mappings.
    pub fn mapped_files(&self) -> Vec<String> {
        let old = self.records_of(kind::MMAP).map(|record| record.string_at(32));
        old.chain(self.records_of(kind::MMAP2).map(|record| record.string_at(64))).collect()
    }

    fn parse_sample(&self, misc: u16, body: &[u8]) -> Sample {
        let id = word(body, 0);
        let index = self.event_with_id(id);
        let event = &self.events[index];
        let mut rest = words(&body[8..]);
        let mut next =
            |bits| if event.has(bits) { rest.next().expect("a short sample") } else { 0 };
        let mut sample = Sample {
            event: index,
            id,
            in_kernel: misc & 7 == 1,
            is_undecided: misc & 0xf00 != 0,
            ..Sample::default()
        };
        sample.ip = next(field::IP);
        let task = next(field::TID);
        (sample.pid, sample.tid) = (task & 0xffff_ffff, task >> 32);
        sample.time = next(field::TIME);
        sample.addr = next(field::ADDR);
        next(field::ID);
        next(field::STREAM_ID);
        sample.cpu = next(field::CPU) & 0xffff_ffff;
        sample.period = next(field::PERIOD);
        sample.callchain = (0..next(field::CALLCHAIN)).map(|_| next(field::CALLCHAIN)).collect();
        if next(field::REGS_USER) != 0 {
            let count = event.user_registers.count_ones();
            sample.user_registers = (0..count).map(|_| next(field::REGS_USER)).collect();
        }
        sample.weight = next(field::WEIGHT | field::WEIGHT_STRUCT);
        sample.data_source = next(field::DATA_SRC);
        sample.transaction = next(field::TRANSACTION);
        if next(field::REGS_INTR) != 0 {
            let count = event.interrupt_registers.count_ones();
            sample.interrupt_registers = (0..count).map(|_| next(field::REGS_INTR)).collect();
        }
        sample.phys_addr = next(field::PHYS_ADDR);
        sample.cgroup = next(field::CGROUP);
        sample.data_page_size = next(field::DATA_PAGE_SIZE);
        sample.code_page_size = next(field::CODE_PAGE_SIZE);
        for _ in 0..next(field::AUX) / 8 {
            next(field::AUX);
        }
        assert_eq!(rest.next(), None, "a sample is longer than its fields: {event:x?}");
        sample
    }
}

impl Event {
    fn parse(file: &[u8], attr: &[u8]) -> Self {
        let flags = word(attr, 40);
        let flag = |bit: u32| flags >> bit & 1 == 1;
        Self {
            pmu: word(attr, 0) as u32,
            config: word(attr, 8),
            period_or_frequency: word(attr, 16),
            sample_type: word(attr, 24),
            excludes_user: flag(4),
            excludes_kernel: flag(5),
            uses_frequency: flag(10),
            precision: flags >> 15 & 3,
            clock: flag(25).then(|| word(attr, 92) as u32),
            user_registers: word(attr, 80),
            interrupt_registers: word(attr, 96),
            ids: words(section(file, &attr[attr.len() - 16..])).collect(),
        }
    }

    /// Whether samples have any of these fields.
    pub fn has(&self, fields: u64) -> bool {
        self.sample_type & fields != 0
    }

    pub fn is_dummy(&self) -> bool {
        (self.pmu, self.config) == (1, 9)
    }

    /// The size of the `sample_id` trailer on this event's non-sample records.
    pub fn trailer_size(&self) -> usize {
        use field::{CPU, ID, IDENTIFIER, STREAM_ID, TID, TIME};
        let fields = self.sample_type & (TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER);
        8 * fields.count_ones() as usize
    }
}

impl Record {
    pub fn word_at(&self, offset: usize) -> u64 {
        word(&self.body, offset)
    }

    pub fn string_at(&self, offset: usize) -> String {
        let bytes = self.body[offset..].split(|&byte| byte == 0).next().unwrap();
        String::from_utf8_lossy(bytes).into_owned()
    }

    /// The id of the record's event, which is the last field of the `sample_id` trailer.
    pub fn id(&self) -> u64 {
        self.word_at(self.body.len() - 8)
    }
}

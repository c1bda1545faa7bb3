//! Copies a recording to a new file, in time order and through a pipeline. `filter`, `archive`,
//! `repair` and the second pass use this.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Destination, Draft, EmbedLevel, OutputFile, Serializer, Symbolizer, Written};
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::filter_changes::FilterChange;
use crate::format::note::Note;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Summary};
use crate::machine::Machine;
use crate::pipeline::{Consumer, Pipeline};

pub struct Rewriter {
    path: PathBuf,
    draft: Draft,
    /// Becomes `file` once the header is known. A piped input has no header until records begin.
    destination: Option<Destination>,
    file: Option<OutputFile>,
    /// The number of events in the header that was written.
    declared_events: usize,
    serializer: Serializer,
    filters: Vec<String>,
    /// Whether stack dumps are unwound into call chains, which can be read without the binaries.
    unwinds: bool,
    /// Whether the output replaces the input file.
    is_in_place: bool,
    /// The output's zstd level.
    compression: Option<i32>,
    /// Adds what the input's header lacks.
    pub complete_header: fn(&mut Header) -> Result<()>,
}

impl Rewriter {
    /// `filters` are the texts of the filters that the pipeline applies. If `names` is `None`, the
    /// input's names are copied as they are.
    pub fn new(path: &Path, filters: &[String], names: Option<EmbedLevel>) -> Result<Self> {
        let (draft, destination) = Draft::prepare(path)?;
        Ok(Self {
            path: path.into(),
            draft,
            destination: Some(destination),
            file: None,
            declared_events: 0,
            serializer: Serializer::new(Vec::new(), None, names.map(Symbolizer::new)),
            unwinds: names == Some(EmbedLevel::Archive),
            filters: filters.to_vec(),
            is_in_place: false,
            compression: None,
            complete_header: |_| Ok(()),
        })
    }

    /// Replaces a recording that was just made. Its warnings were printed then, and are not
    /// repeated.
    pub fn in_place(path: &Path, compression: Option<i32>) -> Result<Self> {
        Ok(Self {
            is_in_place: true,
            compression,
            ..Self::new(path, &[], Some(EmbedLevel::Names))?
        })
    }

    /// The attr that an event is written with, if its stack dumps are unwound.
    fn unwound_attr(&self, attr: &Attr) -> Option<Attr> {
        (self.unwinds && attr.has_dumps()).then(|| attr.with_finished_stacks())
    }

    /// Writes the output's header, and queues a note for each filter of each event.
    fn begin(&mut self, header: &Header, destination: Destination) -> Result<OutputFile> {
        // The reader has already joined deferred call chains to their samples.
        let attrs = header.events.iter().map(|event| {
            let attr = self.unwound_attr(&event.attr).unwrap_or(event.attr);
            Attr { flags: attr.flags - Flags::DEFER_CALLCHAIN, ..attr }
        });
        let mut copy = Header { events: header.events.with_attrs(attrs)?, ..header.clone() };
        for (index, event) in header.events.iter().enumerate() {
            let attr = &event.attr;
            if attr.is_dummy() {
                continue;
            }
            for text in &self.filters {
                ensure!(
                    !attr.samples(SampleType::READ),
                    "the samples of {} hold running totals, so dropping one would falsify the next; use `report --filter`",
                    event.name
                );
                Note::Filter { event: index, text: text.as_bytes() }.put(&mut self.serializer.out);
            }
        }
        (self.complete_header)(&mut copy)?;
        self.declared_events = header.events.len();
        OutputFile::new(self.path.clone(), destination, copy, self.compression)
    }

    fn flush(&mut self, header: &Header) -> Result<()> {
        if let Some(destination) = self.destination.take() {
            self.file = Some(self.begin(header, destination)?);
        }
        ensure!(
            header.events.len() == self.declared_events,
            "the recording adds events midway, which a file cannot; use perf inject"
        );
        self.serializer.flush(self.file.as_mut().expect("the destination has become a file"))
    }

    #[inline]
    fn flush_if_full(&mut self, header: &Header) -> Result<()> {
        if self.serializer.is_full() { self.flush(header) } else { Ok(()) }
    }

    /// Completes the output. It is put at its path only now, so a failure leaves an existing file
    /// as it was.
    pub fn finish(
        mut pipeline: Pipeline<Self>,
        header: &Header,
        input: &Summary,
    ) -> Result<Written> {
        pipeline.filter.filters.compile_for_new_events(header)?;
        let changes = pipeline.take_changes();
        let now = pipeline.now();
        let (mut this, mut rest) = pipeline.split_off_consumer();
        for (index, changes) in changes {
            changes.put(index, &header.events[index], now, &mut this.serializer.out);
        }
        if input.ledger.finished {
            Note::End.put(&mut this.serializer.out);
        }
        this.flush(header)?;
        let written = this.file.expect("flushing makes the file").close()?;
        if this.is_in_place {
            this.draft.replace()?;
            return Ok(written);
        }
        this.draft.publish()?;
        rest.warn();
        crate::messages::warn_of_each(
            this.serializer.symbolizer.iter().flat_map(Symbolizer::warnings),
        );
        Ok(written)
    }
}

impl Consumer for Rewriter {
    const SPLITS_COUNTERS: bool = false;
    const KEEPS_IDS: bool = false;

    fn wants_stacks(&self, _event: usize) -> bool {
        self.unwinds
    }

    #[inline]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        if self.serializer.unwound_attrs.len() != header.events.len() {
            self.serializer.unwound_attrs =
                header.events.iter().map(|event| self.unwound_attr(&event.attr)).collect();
        }
        self.serializer.sample(machine, sample);
        self.flush_if_full(header)
    }

    fn record(&mut self, header: &Header, _: &mut Machine, record: Record) -> Result<()> {
        match Note::parse(record) {
            Some(Note::FilterChange { time, text }) => {
                FilterChange::new(time, text).narrowed(&self.filters).put(&mut self.serializer.out);
            }
            _ => self.serializer.record(record),
        }
        self.flush_if_full(header)
    }

    fn mappings_changed(&mut self) {
        if let Some(symbolizer) = &mut self.serializer.symbolizer {
            symbolizer.forget_cached_thread();
        }
    }
}

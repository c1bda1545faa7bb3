//! Formats the fields of a tracepoint's sample, as text or as JSON.

use std::borrow::Cow;

use foldhash::HashMap;
use serde_json::Value;

use super::line::Line;
use crate::format::Header;
use crate::format::attr::{Attr, pmu};
use crate::format::features::Feature;
use crate::format::record::Mode;
use crate::format::tracing::{FieldValue, KernelLookup, TracePrinter, decode_strings};
use crate::machine::ThreadView;
use crate::text::printable;

#[derive(Default)]
pub struct Traces {
    /// The printer for each tracepoint id.
    printers: HashMap<u64, TracePrinter>,
    /// The kernel's constant strings, by address.
    strings: HashMap<u64, Vec<u8>>,
}

/// Resolves the kernel addresses that a tracepoint's format prints as functions or strings.
struct Addresses<'a> {
    thread: &'a ThreadView<'a>,
    strings: &'a HashMap<u64, Vec<u8>>,
}

impl KernelLookup for Addresses<'_> {
    fn function(&self, address: u64) -> Option<(Cow<'_, [u8]>, u64)> {
        let symbols = &self.thread.machine.symbols;
        let place = self.thread.locate(Mode::Kernel, address);
        let symbol = symbols.symbol_at(place)?;
        Some((symbols.name(symbol), place.offset.wrapping_sub(symbol.range().start)))
    }

    fn constant_string(&self, address: u64) -> Option<&[u8]> {
        self.strings.get(&address).map(Vec::as_slice)
    }
}

impl Traces {
    pub fn new(header: &Header) -> Self {
        let section = header.features.opaque.get(&Feature::TRACING_DATA);
        let tracepoints = header.tracepoints_by_id().into_iter();
        Self {
            printers: tracepoints.map(|(id, known)| (id, TracePrinter::new(known))).collect(),
            strings: section.and_then(|section| decode_strings(section)).unwrap_or_default(),
        }
    }

    fn printer(&self, event: &Attr) -> Option<&TracePrinter> {
        if event.kind == pmu::TRACEPOINT { self.printers.get(&event.config) } else { None }
    }

    pub fn write(&self, out: &mut Line, event: &Attr, raw: &[u8], thread: &ThreadView) {
        if let Some(printer) = self.printer(event)
            && !raw.is_empty()
        {
            out.text(&printable(&printer.text(raw, &Addresses { thread, strings: &self.strings })));
        }
    }

    /// The fields as a JSON object. Pointers are written as strings, like other addresses.
    pub fn json(&self, event: &Attr, raw: &[u8]) -> Option<Value> {
        let entries = self.printer(event)?.values(raw).map(|(field, value)| {
            let value = match value {
                FieldValue::Number(n) if field.is_pointer() => format!("{:#x}", n as u64).into(),
                FieldValue::Number(n) if field.signed => (n as i64).into(),
                FieldValue::Number(n) => (n as u64).into(),
                FieldValue::Text(text) => printable(text).into(),
                FieldValue::Bytes(bytes) => field
                    .elements(bytes)
                    .map(|n| if field.signed { Value::from(n.bits as i64) } else { n.bits.into() })
                    .collect::<Value>(),
            };
            (printable(field.name.as_bytes()), value)
        });
        Some(entries.collect())
    }
}

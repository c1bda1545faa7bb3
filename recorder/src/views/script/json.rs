//! A sample as one line of JSON. Addresses are strings, since many readers round large numbers.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::{PrintableSample, Printer};
use crate::format::attr::SampleType;
use crate::format::event_kind::SampleRole;
use crate::format::record::Mode;
use crate::format::sample::{Details, Registers};
use crate::text::printable;
use crate::views::labels::list_json;
use crate::views::ledger;

fn address(value: u64) -> Value {
    format!("{value:#x}").into()
}

impl Printer<'_> {
    pub(super) fn sample_json(&mut self, printed: &PrintableSample) -> Value {
        let PrintableSample { sample, thread, fields, .. } = *printed;
        let details = printed.details.copied().unwrap_or_default();
        let mut object = Map::new();
        let mut put = |field: Fields, key: &str, value: &dyn Fn() -> Value| {
            if fields.intersects(field) {
                object.insert(key.into(), value());
            }
        };
        put(Fields::COMM, "comm", &|| printable(thread.machine.comm(thread.comm)).into());
        put(Fields::PID | Fields::TID, "pid", &|| sample.pid.0.into());
        put(Fields::TID, "tid", &|| sample.tid.0.into());
        put(Fields::CPU, "cpu", &|| sample.cpu.into());
        put(Fields::MISC, "kernel", &|| (sample.mode() == Mode::Kernel).into());
        put(Fields::TIME, "time", &|| sample.time.into());
        let wall_time = sample.time.wrapping_add(self.wall_shift);
        put(Fields::TOD, "tod", &|| {
            crate::calendar::local(wall_time).strftime("%FT%T%.9f%:z").to_string().into()
        });
        put(Fields::PERIOD, "period", &|| sample.period.into());
        if sample.attr.is_aggregated() {
            put(Fields::all(), "count", &|| sample.count().into());
        }
        put(Fields::EVENT, "event", &|| printed.name.into());
        put(Fields::LABELS, "labels", &|| {
            list_json(printed.labels, sample.labels().unwrap_or_default())
        });
        put(Fields::ADDR, "addr", &|| address(sample.addr));
        self.details_json(printed, &details, &mut put);
        if let Some(state) = sample.off_cpu_state() {
            object.insert("state".into(), state.name().into());
            let length =
                if sample.merged == 0 { sample.details().map(|it| it.weight) } else { None };
            object.insert("wait".into(), length.into());
        } else if sample.attr.role() == SampleRole::Cause {
            object.insert("woken".into(), sample.addr.into());
            object.insert("interrupt".into(), sample.is_interrupt().into());
        }
        if let Some(cause) = sample.marks.undecided {
            object.insert("undecided".into(), ledger::undecided_key(cause).into());
        }
        if fields.contains(Fields::TRACE)
            && let Some(trace) = self.traces.json(sample.attr, details.raw)
        {
            object.insert("fields".into(), trace);
        }
        if fields.contains(Fields::IP) {
            object.extend(
                self.frames_json(printed, sample.mode(), thread.named_ip(sample), false)
                    .into_iter()
                    .flatten(),
            );
        }
        if fields.contains(Fields::IP)
            && sample.attr.samples(SampleType::CALLCHAIN)
            && !self.options.hide_stacks
        {
            let inlines = self.options.inlines.applies_to(sample.attr);
            let most = self.options.max_stack;
            let trimmed = self.trimmer.as_mut().map(|it| it.frames(thread, sample, inlines));
            let mut at =
                |mode, address| self.frames_json(printed, mode, address, inlines).into_iter();
            let frames: Vec<_> = match trimmed {
                Some(shown) => shown
                    .iter()
                    .take(most)
                    .filter_map(|it| at(it.mode, it.address).nth_back(it.depth))
                    .collect(),
                None => sample
                    .frames()
                    .take(most)
                    .flat_map(|(mode, address)| at(mode, address))
                    .collect(),
            };
            object.insert("stack".into(), frames.into_iter().map(Value::Object).collect());
        }
        object.into()
    }

    fn details_json(
        &self,
        printed: &PrintableSample,
        details: &Details,
        put: &mut impl FnMut(Fields, &str, &dyn Fn() -> Value),
    ) {
        let registers = |registers: Registers| -> Value {
            let name = |number: u32| {
                self.register_names
                    .get(number as usize)
                    .map_or(number.to_string(), |&name| name.into())
            };
            registers.iter().map(|(number, value)| (name(number), address(value))).collect()
        };
        put(Fields::DATA_SRC, "data_src", &|| address(details.data_source));
        put(Fields::WEIGHT, "weight", &|| details.weight.into());
        put(Fields::INS_LAT, "ins_lat", &|| (details.weight_parts >> 32 & 0xffff).into());
        put(Fields::RETIRE_LAT, "retire_lat", &|| (details.weight_parts >> 48).into());
        put(Fields::CGROUP, "cgroup", &|| printed.cgroup().into());
        put(Fields::IREGS, "iregs", &|| registers(details.intr_regs));
        put(Fields::UREGS, "uregs", &|| registers(details.user_regs));
        put(Fields::BRSTACK, "brstack", &|| {
            details
                .branches
                .iter()
                .map(
                    |[from, to, _]| json!({ "from": address(from.get()), "to": address(to.get()) }),
                )
                .collect()
        });
        put(Fields::PHYS_ADDR, "phys_addr", &|| address(details.phys_addr));
        put(Fields::DATA_PAGE_SIZE, "data_page_size", &|| details.data_page_size.into());
        put(Fields::CODE_PAGE_SIZE, "code_page_size", &|| details.code_page_size.into());
    }

    fn frames_json(
        &mut self,
        printed: &PrintableSample,
        mode: Mode,
        ip: u64,
        inlines: bool,
    ) -> Vec<Map<String, Value>> {
        let symbols = &printed.thread.machine.symbols;
        let has = |field| printed.fields.contains(field);
        let mut frames = Vec::new();
        self.frames.names.describe(
            symbols,
            printed.thread.locate(mode, ip),
            inlines,
            has(Fields::SRCLINE),
            |frame| {
                let entries = [
                    (true, "ip", address(ip)),
                    (has(Fields::SYM), "symbol", frame.function.map(|(name, _)| name).into()),
                    (
                        has(Fields::SYMOFF),
                        "offset",
                        frame.function.map(|(_, offset)| offset).into(),
                    ),
                    (
                        has(Fields::DSO),
                        "dso",
                        printable(&symbols.dso(frame.place.dso).description.path).into(),
                    ),
                    (has(Fields::DSOFF), "dso_offset", address(frame.place.offset)),
                    (has(Fields::SRCLINE), "srcline", frame.line.map(|line| line.short()).into()),
                    (frame.is_inlined, "inlined", true.into()),
                ];
                frames.push(
                    entries
                        .into_iter()
                        .filter(|entry| entry.0)
                        .map(|(_, key, value)| (key.into(), value))
                        .collect(),
                );
            },
        );
        frames
    }
}

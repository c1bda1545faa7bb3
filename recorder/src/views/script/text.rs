//! A sample in the layout of `perf script`.

use zerocopy::little_endian::U64;

use super::fields::Fields;
use super::frames::Style;
use super::line::Line;
use super::{PrintableSample, Printer, memory};
use crate::calendar;
use crate::format::attr::{SampleType, pmu};
use crate::format::record::{Mode, Trailer};
use crate::format::sample::{Details, Registers};
use crate::text::printable;
use crate::views::labels::list_text;

/// The data for the start of a line, which is the same for samples and other records.
pub struct LinePrefix<'a> {
    pub comm: &'a [u8],
    pub trailer: Trailer,
    pub mode: Mode,
}

impl Printer<'_> {
    #[inline]
    pub(super) fn write_prefix(&mut self, prefix: &LinePrefix, fields: Fields, has_stack: bool) {
        let line = &mut self.line;
        let has = |field| fields.contains(field);
        let trailer = prefix.trailer;
        if has(Fields::COMM) {
            line.right(if has_stack && has(Fields::IP) { 0 } else { 16 }, &printable(prefix.comm))
                .text(" ");
        }
        match (has(Fields::PID), has(Fields::TID)) {
            (true, true) => line
                .number(7, trailer.pid.0)
                .text("/")
                .left(7, itoa::Buffer::new().format(trailer.tid.0))
                .text(" "),
            (true, false) => line.number(7, trailer.pid.0).text(" "),
            (false, true) => line.number(7, trailer.tid.0).text(" "),
            (false, false) => line,
        };
        if has(Fields::CPU) {
            line.text("[").zero_padded(3, trailer.cpu.into()).text("] ");
        }
        if has(Fields::MISC) {
            line.left(6, ["", "K", "U", "KUH", "G", "KGg"][prefix.mode as usize]);
        }
        let (digits, unit) = if self.options.nanoseconds { (9, 1) } else { (6, 1000) };
        if has(Fields::TOD) {
            line.text(&calendar::date_and_time(trailer.time.wrapping_add(self.wall_shift), digits))
                .text(" ");
        }
        if has(Fields::TIME) {
            line.number(5, trailer.time / 1_000_000_000)
                .text(".")
                .zero_padded(digits, trailer.time % 1_000_000_000 / unit)
                .text(": ");
        }
    }

    #[inline]
    pub(super) fn sample_text(&mut self, printed: &PrintableSample) {
        let PrintableSample { sample, thread, fields, details, .. } = *printed;
        let has = |field| fields.contains(field);
        let has_stack = sample.attr.samples(SampleType::CALLCHAIN) && !self.options.hide_stacks;
        let trailer = Trailer {
            pid: sample.pid,
            tid: sample.tid,
            time: sample.time,
            cpu: sample.cpu.unwrap_or(0),
            id: sample.id,
        };
        self.write_prefix(
            &LinePrefix { comm: thread.machine.comm(thread.comm), trailer, mode: sample.mode() },
            fields,
            has_stack,
        );
        if has(Fields::PERIOD) {
            self.line.number(10, sample.period).text(" ");
        }
        if has(Fields::EVENT) {
            self.line.right(printed.name_width, printed.name).text(": ");
        }
        if has(Fields::LABELS)
            && let text = list_text(printed.labels, sample.labels().unwrap_or_default())
            && !text.is_empty()
        {
            self.line.text(&text).text(" ");
        }
        if let Some(details) = details
            && has(Fields::TRACE)
        {
            self.traces.write(&mut self.line, sample.attr, details.raw, thread);
        }
        if has(Fields::ADDR) {
            self.data_address(printed);
        }
        if let Some(details) = details {
            self.memory_fields(details, printed);
        }
        if has(Fields::IP) && has_stack {
            self.line.text("\n");
            let style = Style {
                fields,
                in_stack: true,
                inlines: self.options.inlines.applies_to(sample.attr),
            };
            if let Some(trimmer) = &mut self.trimmer {
                for shown in trimmer
                    .frames(thread, sample, style.inlines)
                    .into_iter()
                    .take(self.options.max_stack)
                {
                    self.frames.write_one(&mut self.line, thread, shown, style);
                }
            } else {
                for (mode, address) in sample.frames().take(self.options.max_stack) {
                    self.frames.write(&mut self.line, thread, mode, address, style);
                }
            }
        } else if has(Fields::IP) {
            let style = Style { fields, in_stack: false, inlines: false };
            self.frames.write(
                self.line.text(" "),
                thread,
                sample.mode(),
                thread.named_ip(sample),
                style,
            );
        }
        if let Some(details) = details {
            self.trailing_fields(details, fields);
        }
        self.line.text("\n");
    }

    /// Prints the data address. For a page fault it is symbolized like a code address. For other
    /// events it is only a number.
    fn data_address(&mut self, &PrintableSample { sample, thread, fields, .. }: &PrintableSample) {
        let is_fault = sample.attr.kind == pmu::SOFTWARE && matches!(sample.attr.config, 2 | 5 | 6);
        if !is_fault {
            self.line.hex(16, sample.addr);
            return;
        }
        let mode = if thread.mapping(Mode::Kernel, sample.addr).is_some() {
            Mode::Kernel
        } else {
            Mode::User
        };
        let style = Style { fields: fields - Fields::SRCLINE, in_stack: false, inlines: false };
        self.frames.write(&mut self.line, thread, mode, sample.addr, style);
    }

    fn memory_fields(&mut self, details: &Details, printed: &PrintableSample) {
        let fields = printed.fields;
        if fields.contains(Fields::DATA_SRC) {
            let text =
                format!("{:16x} {}", details.data_source, memory::data_source(details.data_source));
            self.data_source_width = self.data_source_width.max(text.len());
            self.line.left(self.data_source_width, &text);
        }
        let parts = details.weight_parts;
        for (field, value) in [
            (Fields::WEIGHT, details.weight),
            (Fields::INS_LAT, parts >> 32 & 0xffff),
            (Fields::RETIRE_LAT, parts >> 48),
        ] {
            if fields.contains(field) {
                self.line.number(16, value);
            }
        }
        if fields.contains(Fields::CGROUP) {
            self.line.text(" ").text(printed.cgroup().as_deref().unwrap_or("unknown"));
        }
    }

    /// Prints the fields that follow the instruction or the stack.
    fn trailing_fields(&mut self, details: &Details, fields: Fields) {
        let line = &mut self.line;
        for (field, registers) in
            [(Fields::IREGS, details.intr_regs), (Fields::UREGS, details.user_regs)]
        {
            if fields.contains(field) && registers.abi != 0 {
                write_registers(line, registers, self.register_names);
            }
        }
        if fields.contains(Fields::BRSTACK) {
            for branch in details.branches {
                line.text(&memory::branch(branch.map(U64::get)));
            }
        }
        if fields.contains(Fields::PHYS_ADDR) {
            line.hex(16, details.phys_addr);
        }
        for (field, size) in [
            (Fields::DATA_PAGE_SIZE, details.data_page_size),
            (Fields::CODE_PAGE_SIZE, details.code_page_size),
        ] {
            if fields.contains(field) {
                line.text(" ").text(&memory::page_size(size));
            }
        }
    }
}

fn write_registers(line: &mut Line, registers: Registers, names: &[&str]) {
    line.text(" ABI:").number(0, registers.abi).text(" ");
    for (number, value) in registers.iter() {
        line.right(5, names.get(number as usize).unwrap_or(&"unknown"))
            .text(":0x")
            .hex(0, value)
            .text(" ");
    }
}

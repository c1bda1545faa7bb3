//! `stacks`: what each thread is doing at the end of a very short wall-clock recording. A thread that is
//! waiting then has a sample of that wait. Any other is running, and its latest tick shows where.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use recorder_common::waits::State;
use serde_json::json;

use crate::format::labels::{Value, named_values};
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Tid};
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::profile::frames::{Detail, FrameId, Frames, Function, Inlines, Nameless};
use crate::profile::trim::Trim;
use crate::symbols::{Place, Symbols};
use crate::text::{counted, printable};

/// The labels that the recording must have.
pub const LABELS: [&str; 2] = ["syscall", "object"];
/// How many threads of a group the text names.
const MAX_LISTED: usize = 20;

/// One sample of a thread.
struct Sighting {
    pid: Pid,
    time: u64,
    name: String,
    state: State,
    /// Each of [`LABELS`].
    labels: [Option<String>; 2],
    /// Leaf first.
    stack: Vec<FrameId>,
    is_cut: bool,
    is_under_root: bool,
}

/// Keeps each thread's latest tick and its latest wait.
pub struct LatestSamples {
    frames: Frames,
    threads: BTreeMap<Tid, [Option<Sighting>; 2]>,
}

impl Consumer for LatestSamples {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let thread = machine.view(sample.pid, sample.tid);
        let mut stack = Vec::new();
        let is_rooted = self.frames.push_stack(&thread, sample, &mut stack);
        let values = named_values(&header.labels, sample.labels().unwrap_or_default());
        let label = |name| {
            values.iter().find(|it| it.0 == name && it.1 != Value::None).map(|it| it.1.shown())
        };
        let is_wait = sample.off_cpu_state().is_some();
        // The first frame of a wait is its state.
        stack.drain(..usize::from(is_wait));
        self.threads.entry(sample.tid).or_default()[usize::from(is_wait)] = Some(Sighting {
            pid: sample.pid,
            time: sample.time,
            name: printable(thread.machine.comm(thread.comm)).into(),
            state: sample.state(),
            labels: LABELS.map(label),
            stack,
            is_cut: sample.is_cut() && !is_rooted,
            is_under_root: is_rooted || self.frames.trim.root.is_none(),
        });
        Ok(())
    }
}

/// A thread as /proc lists it.
pub struct Listed {
    pub pid: Pid,
    pub tid: Tid,
    pub name: String,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ShownFrame {
    function: String,
    /// Without debug information, `None`.
    line: Option<String>,
    binary: String,
    is_kernel: bool,
    is_inlined: bool,
    /// Whether it is interpreted, or from a JIT compiler.
    is_script: bool,
}

/// What the threads of a group have in common.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Activity {
    /// Empty for a thread without a sample.
    state: &'static str,
    syscall: Option<String>,
    frames: Vec<ShownFrame>,
    is_cut: bool,
}

struct Member {
    pid: Pid,
    tid: Tid,
    name: String,
    object: Option<String>,
}

/// Running threads come first, and then those in a script's code. Smaller groups come first, since the odd thread is what people look for.
pub struct Groups(Vec<(Activity, Vec<Member>)>);

impl LatestSamples {
    pub fn new(trim: Trim) -> Self {
        let detail = Detail {
            inlines: Inlines::Always,
            lines: true,
            addresses: true,
            nameless: Nameless::Grouped,
            ..Detail::default()
        };
        Self { frames: Frames::new(detail, trim), threads: BTreeMap::new() }
    }

    pub fn warnings(&self, symbols: &Symbols) -> impl Iterator<Item = String> {
        self.frames.trim_warnings(symbols)
    }

    pub fn has_seen(&self, tid: Tid) -> bool {
        self.threads.contains_key(&tid)
    }

    fn shown(&self, symbols: &Symbols, id: FrameId) -> ShownFrame {
        let frame = self.frames.get(id);
        let has_line = frame
            .offset
            .and_then(|offset| symbols.line_at(Place { dso: frame.dso, offset }))
            .is_some();
        ShownFrame {
            function: printable(&self.frames.label(symbols, frame)).into(),
            line: frame
                .line
                .filter(|_| has_line)
                .map(|line| printable(self.frames.text(line)).into()),
            binary: printable(&symbols.dso(frame.dso).short_name).into(),
            is_script: frame.is_jit_or_interpreted(symbols),
            is_kernel: frame.mode == Mode::Kernel,
            is_inlined: matches!(frame.function, Function::Inlined { .. }),
        }
    }

    /// `end` is a time just before sampling stopped. Without `shows_kernel`, the kernel's frames are
    /// left out unless they are all that there is, or tell what I/O a thread is blocked in.
    pub fn groups(
        &self,
        symbols: &Symbols,
        threads: Vec<Listed>,
        end: u64,
        shows_kernel: bool,
    ) -> Groups {
        let mut groups = BTreeMap::<Activity, Vec<Member>>::new();
        for Listed { pid, tid, name, is_stopped } in threads {
            let sighting = self.threads.get(&tid).and_then(|[tick, wait]| {
                wait.as_ref().filter(|wait| wait.time >= end).or(tick.as_ref()).or(wait.as_ref())
            });
            let Some(it) = sighting else {
                groups.entry(Activity::default()).or_default().push(Member {
                    pid,
                    tid,
                    name,
                    object: None,
                });
                continue;
            };
            // A stack that is cut short may be under the root, and so stays.
            if !it.is_under_root && !it.is_cut {
                continue;
            }
            let mut frames = Vec::from_iter(it.stack.iter().map(|&id| self.shown(symbols, id)));
            if !shows_kernel && it.state != State::Io && frames.iter().any(|frame| !frame.is_kernel)
            {
                frames.retain(|frame| !frame.is_kernel);
            }
            let state =
                if is_stopped && it.state != State::Running { "stopped" } else { it.state.name() };
            let [syscall, object] = it.labels.clone();
            let members =
                groups.entry(Activity { state, syscall, frames, is_cut: it.is_cut }).or_default();
            members.push(Member { pid: it.pid, tid, name: it.name.clone(), object });
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(it, members)| {
            let is_busy =
                [State::Running, State::Preempted].iter().any(|state| state.name() == it.state);
            let has_script = it.frames.iter().any(|frame| frame.is_script);
            (it.state.is_empty(), Reverse((is_busy, has_script)), members.len(), members[0].tid)
        });
        Groups(groups)
    }
}

impl Groups {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        let members = || self.0.iter().flat_map(|group| &group.1);
        let has_one_process =
            members().all(|it| members().next().map(|first| first.pid) == Some(it.pid));
        for (index, (activity, members)) in self.0.iter().enumerate() {
            let count = counted(members.len() as u64, "thread", "threads");
            let state = match activity.state {
                "" => "without a sample, as happens to one that is starting or ending",
                "io" => "blocked (io)",
                state => state,
            };
            let syscall = activity.syscall.as_ref().map_or(String::new(), |it| format!(" in {it}"));
            writeln!(out, "{}{count}, {state}{syscall}", if index > 0 { "\n" } else { "" })?;
            for Member { pid, tid, name, object } in members.iter().take(MAX_LISTED) {
                let process = if has_one_process { String::new() } else { format!("{}/", pid.0) };
                let object = object.as_ref().map_or(String::new(), |it| format!(", on {it}"));
                writeln!(out, "  {process}{} {name}{object}", tid.0)?;
            }
            if members.len() > MAX_LISTED {
                writeln!(out, "  and {} more, which --json lists", members.len() - MAX_LISTED)?;
            }
            for frame in &activity.frames {
                let level = if frame.is_kernel { "[k] " } else { "" };
                let inlined = if frame.is_inlined { " (inlined)" } else { "" };
                let says_binary = frame.is_kernel || frame.function.starts_with('[');
                let place = frame.line.as_ref().or((!says_binary).then_some(&frame.binary));
                let place = place.map_or(String::new(), |it| format!("  {it}"));
                writeln!(out, "      {level}{}{inlined}{place}", frame.function)?;
            }
            if activity.is_cut {
                writeln!(out, "      [stack cut short]")?;
            }
        }
        Ok(())
    }

    pub fn json(&self) -> serde_json::Value {
        let frame = |it: &ShownFrame| json!({ "symbol": it.function, "dso": it.binary, "srcline": it.line, "kernel": it.is_kernel, "inlined": it.is_inlined });
        let member = |it: &Member| json!({ "pid": it.pid.0, "tid": it.tid.0, "comm": it.name, "object": it.object });
        let group = |(it, members): &(Activity, Vec<Member>)| {
            json!({
                "state": Some(it.state).filter(|state| !state.is_empty()),
                "syscall": it.syscall,
                "cut": it.is_cut,
                "stack": Vec::from_iter(it.frames.iter().map(frame)),
                "threads": Vec::from_iter(members.iter().map(member)),
            })
        };
        json!({ "groups": Vec::from_iter(self.0.iter().map(group)) })
    }
}

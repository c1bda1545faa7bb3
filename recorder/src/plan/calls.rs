//! Plans `--calls`: which calls to follow. Unless they only trigger snapshots, every event keeps
//! just the samples inside those calls.

use anyhow::{Result, ensure};
use recorder_common::calls::{Following, MAX_SUBJECTS};

use super::Plan;
use super::events::ProbePoint;
use super::options::{CallChoice, Options};
use crate::format::calls::CallRules;
use crate::host::clock::Clock;

/// Far longer than any name that a user would type.
const MAX_NAME_BYTES: usize = 4096;
/// The systems of tracepoints between which a thread can return to user space.
const OF_TASKS: [&str; 4] = ["sched:", "task:", "signal:", "syscalls:"];

/// Where a call starts and ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallBounds {
    /// From a function's entry until it returns.
    Function(ProbePoint),
    /// `START..END`: the span from one probe to another.
    Span([ProbePoint; 2]),
}

impl CallBounds {
    fn parse(text: &str) -> Result<Self> {
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&text.len()),
            "--calls takes a function, or START..END, of at most {MAX_NAME_BYTES} bytes"
        );
        // Mangled names and variadic signatures can contain `..` themselves.
        let is_name = text.starts_with("_Z") || text.contains('(');
        Ok(match text.split_once("..") {
            Some((start, end)) if !is_name => {
                let points = [ProbePoint::of_span(start.trim())?, ProbePoint::of_span(end.trim())?];
                ensure!(points[0] != points[1], "--calls START..END needs two different probes");
                Self::Span(points)
            }
            _ => Self::Function(ProbePoint::Function { binary: None, name: text.into() }),
        })
    }

    /// If this is a span between two tracepoints, their names.
    fn tracepoints(&self) -> Option<[&str; 2]> {
        use ProbePoint::Tracepoint;
        let Self::Span([Tracepoint { name: start, .. }, Tracepoint { name: end, .. }]) = self
        else {
            return None;
        };
        Some([start, end])
    }

    pub fn has_uprobes(&self) -> bool {
        self.tracepoints().is_none()
    }

    /// If this is the span of one system call, its name.
    pub fn system_call(&self) -> Option<&str> {
        let [start, end] = self.tracepoints()?;
        let name = start.strip_prefix("syscalls:sys_enter_")?;
        (end.strip_prefix("syscalls:sys_exit_") == Some(name)).then_some(name)
    }

    /// Whether the span lies within one entry into the kernel: that of a system call, or of a pair
    /// such as `contention_begin..contention_end`. A task's life is not such a span.
    fn is_in_kernel(&self) -> bool {
        let is_pair = |[start, end]: [&str; 2]| {
            let [start, end] = [start, end].map(|name| name.rsplit_once('_').map(|it| it.0));
            start == end
                && start.is_some_and(|stem| !OF_TASKS.iter().any(|it| stem.starts_with(it)))
        };
        self.system_call().is_some() || self.tracepoints().is_some_and(is_pair)
    }
}

#[derive(Clone, Debug)]
pub struct CallPlan {
    pub rules: CallRules,
    /// Each subject, as it was given and as it was understood.
    pub subjects: Vec<(String, CallBounds)>,
}

impl CallPlan {
    fn new(choice: &CallChoice) -> Result<Self> {
        let mut subjects = Vec::<(String, _)>::new();
        for text in &choice.subjects {
            let bounds = CallBounds::parse(text.trim())?;
            if !subjects.iter().any(|(_, earlier)| *earlier == bounds) {
                subjects.push((text.clone(), bounds));
            }
        }
        ensure!(
            subjects.len() <= MAX_SUBJECTS as usize,
            "--calls is given {} times, and the limit is {MAX_SUBJECTS}; name a common caller",
            subjects.len()
        );
        Ok(Self { rules: choice.rules(), subjects })
    }

    pub fn bounds(&self) -> impl Iterator<Item = &CallBounds> {
        self.subjects.iter().map(|(_, bounds)| bounds)
    }

    pub fn has_uprobes(&self) -> bool {
        self.bounds().any(CallBounds::has_uprobes)
    }

    pub fn following(&self) -> Following {
        let bits = |has: fn(&CallBounds) -> bool| {
            (0..).zip(self.bounds()).map(|(index, bounds)| u16::from(has(bounds)) << index).sum()
        };
        Following {
            subjects: self.subjects.len() as u16,
            functions: bits(|bounds| matches!(bounds, CallBounds::Function(_))),
            in_kernel: bits(CallBounds::is_in_kernel),
            has_uprobes: self.has_uprobes().into(),
            is_innermost: self.rules.is_innermost.into(),
        }
    }
}

impl Plan {
    pub(super) fn follow_calls(&mut self, options: &Options) -> Result<()> {
        let Some(choice) = &options.calls else { return Ok(()) };
        let sampling = &options.sampling;
        ensure!(
            sampling.clock == Clock::MONOTONIC,
            "calls are timed by the monotonic clock; drop -k"
        );
        ensure!(
            sampling.aggregate.is_none() || choice.threshold.is_none(),
            "--aggregate merges the samples of fast and slow calls; drop it or --slower-than"
        );
        self.calls = Some(CallPlan::new(choice)?);
        Ok(())
    }

    /// The calls, if samples must be inside one to be kept.
    pub fn call_filter(&self) -> Option<&CallPlan> {
        self.calls.as_ref().filter(|calls| calls.rules.is_filter)
    }

    pub(super) fn confinement(&self) -> Following {
        self.call_filter().map_or(Following::NOTHING, CallPlan::following)
    }

    pub(super) fn check_calls(&self) -> Result<()> {
        if let Some(event) = self.events.iter().find(|event| event.spec.tracepoint.is_some()) {
            ensure!(
                self.call_filter().is_none(),
                "--calls cannot choose among the hits of `{}`, as a tracepoint takes no eBPF program; \
                 record it apart",
                event.spec.name
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(subject: &str) -> Result<String> {
        Ok(match CallBounds::parse(subject.trim())? {
            CallBounds::Function(point) => point.to_string(),
            CallBounds::Span([start, end]) => format!("{start} to {end}"),
        })
    }

    #[test]
    fn dots_make_a_span_unless_they_are_part_of_a_name() {
        let span = "USDT probe `query__start` to USDT probe `pg:query__done`";
        assert_eq!(described("query-start .. sdt_pg:query__done").unwrap(), span);
        for name in ["ns::log(char const*, ...)", "_ZN3a..b1cE", "f.part.0"] {
            assert_eq!(described(name).unwrap(), format!("function `{name}`"));
        }
        for bad in ["", " ", "a..", "..b", "a..a"] {
            assert!(described(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_matching_tracepoints_make_a_span_within_the_kernel() {
        let is_in_kernel = |(start, end): (&str, &str)| {
            let points =
                [start, end].map(|name| ProbePoint::Tracepoint { id: 0, name: name.into() });
            CallBounds::Span(points).is_in_kernel()
        };
        let spans = [
            ("syscalls:sys_enter_fsync", "syscalls:sys_exit_fsync"),
            ("lock:contention_begin", "lock:contention_end"),
            ("syscalls:sys_enter_read", "syscalls:sys_enter_write"),
            ("sched:sched_process_exec", "sched:sched_process_exit"),
        ];
        assert_eq!(spans.map(is_in_kernel), [true, true, false, false]);
    }
}

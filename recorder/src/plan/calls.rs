//! Plans `--calls`: which calls to follow. Unless they only trigger snapshots, every event keeps
//! just the samples inside those calls.

use anyhow::{Result, ensure};
use recorder_common::calls::Following;

use super::Plan;
use super::events::ProbePoint;
use super::options::{CallChoice, Options};
use crate::host::clock::Clock;

/// Far longer than any name that a user would type.
const MAX_NAME_BYTES: usize = 4096;

/// Where a call starts and ends.
#[derive(Clone, Debug)]
pub enum CallBounds {
    /// From a function's entry until it returns.
    Function(ProbePoint),
    /// `START..END`: the span from one probe to another.
    Span([ProbePoint; 2]),
}

#[derive(Clone, Debug)]
pub struct CallPlan {
    pub choice: CallChoice,
    pub bounds: CallBounds,
}

impl CallPlan {
    fn new(choice: &CallChoice) -> Result<Self> {
        let text = choice.subject.trim();
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&text.len()),
            "--calls takes a function, or START..END, of at most {MAX_NAME_BYTES} bytes"
        );
        // Mangled names and variadic signatures can contain `..` themselves.
        let is_name = text.starts_with("_Z") || text.contains('(');
        let bounds = match text.split_once("..") {
            Some((start, end)) if !is_name => {
                let points = [ProbePoint::of_span(start.trim())?, ProbePoint::of_span(end.trim())?];
                ensure!(points[0] != points[1], "--calls START..END needs two different probes");
                CallBounds::Span(points)
            }
            _ => CallBounds::Function(ProbePoint::Function { binary: None, name: text.into() }),
        };
        Ok(Self { choice: choice.clone(), bounds })
    }

    pub fn has_only_tracepoints(&self) -> bool {
        matches!(
            self.bounds,
            CallBounds::Span([ProbePoint::Tracepoint { .. }, ProbePoint::Tracepoint { .. }])
        )
    }

    pub fn following(&self) -> Following {
        match self.bounds {
            CallBounds::Function(_) => Following::Function,
            CallBounds::Span(_) => Following::Spans,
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

    /// The kind of call that a sample must be inside to be kept, or `Nothing` if there is no such
    /// limit.
    pub(super) fn confinement(&self) -> Following {
        let filter = self.calls.as_ref().filter(|calls| calls.choice.is_filter());
        filter.map_or(Following::Nothing, CallPlan::following)
    }

    pub(super) fn check_calls(&self) -> Result<()> {
        if let Some(event) = self.events.iter().find(|event| event.spec.tracepoint.is_some()) {
            ensure!(
                self.confinement() == Following::Nothing,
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
        let choice = CallChoice { subject: subject.into(), threshold: None, snapshot_gap: None };
        Ok(match CallPlan::new(&choice)?.bounds {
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
}

//! Sets an event's sampling rate and the fields of its samples.

use anyhow::{Result, ensure};
use log::warn;

use super::events::Spec;
use super::options::{Options, Rate, Tasks};
use crate::format::attr::{Attr, Flags, SampleType, pmu};
use crate::host::limits::highest_sample_rate;

/// Used if `kernel.perf_event_max_sample_rate` cannot be read.
const ASSUMED_HIGHEST_RATE: u64 = 4000;

/// How many samples a call gets by default if it only just reaches `--slower-than`.
const SAMPLES_PER_SLOW_CALL: f64 = 100.0;
const LOWEST_RATE_FOR_SLOW_CALLS: u64 = 100;

/// In Hz. Under `--slower-than`, nearly every interrupt is for a sample that is dropped, so the rate
/// is no higher than a slow call needs. It is then odd, to stay out of step with the scheduler's tick.
fn default_frequency(options: &Options) -> u64 {
    let usual = options.purpose.default_frequency();
    options.calls.as_ref().and_then(|calls| calls.threshold).map_or(usual, |threshold| {
        let needed = (SAMPLES_PER_SLOW_CALL / threshold.as_secs_f64()).round() as u64;
        usual.min(needed.max(LOWEST_RATE_FOR_SLOW_CALLS) | 1)
    })
}

/// The default rate in Hz, if `--slower-than` lowered it and this event is sampled at it.
pub fn lowered_frequency(spec: &Spec, options: &Options) -> Option<u64> {
    let is_default = spec.rate.or(options.sampling.rate).is_none() && spec.attr.has(Flags::FREQ);
    Some(default_frequency(options))
        .filter(|&frequency| is_default && frequency < options.purpose.default_frequency())
}

/// The fields that the samples of every event have.
pub fn always_sampled(options: &Options) -> SampleType {
    let on_whole_cpus = matches!(options.target.tasks, Tasks::All) || options.target.cpus.is_some();
    let cpu = if on_whole_cpus || options.sampling.switch_events {
        SampleType::CPU
    } else {
        SampleType::empty()
    };
    SampleType::IDENTIFIER | SampleType::IP | SampleType::TID | SampleType::TIME | cpu
}

pub fn configure_sampling(spec: &mut Spec, options: &Options) -> Result<()> {
    let sampling = &options.sampling;
    let Spec { name, attr, .. } = spec;
    ensure!(!attr.is_dummy(), "`{name}` takes no samples; name another event");
    let each_hit =
        matches!(attr.kind, pmu::BREAKPOINT | pmu::TRACEPOINT).then_some(Rate::Period(1));
    let frequency = default_frequency(options);
    set_rate(attr, spec.rate.or(sampling.rate).or(each_hit).unwrap_or(Rate::Frequency(frequency)));
    attr.sample_type |= always_sampled(options) | sampling.fields;
    if attr.kind == pmu::TRACEPOINT {
        attr.sample_type |= SampleType::RAW | SampleType::CPU;
        attr.sample_type
            .set(SampleType::PERIOD, attr.samples(SampleType::PERIOD) || attr.period_or_freq == 1);
    }
    if let Some(wanted) = spec.callchain {
        attr.sample_type.set(SampleType::CALLCHAIN, wanted);
    }
    attr.user_regs = sampling.user_regs;
    attr.intr_regs = sampling.intr_regs;
    attr.sample_type.set(SampleType::REGS_USER, attr.user_regs != 0);
    attr.sample_type.set(SampleType::REGS_INTR, attr.intr_regs != 0);

    let is_fixed = !attr.has(Flags::FREQ);
    if is_fixed
        && attr.period_or_freq > 1
        && attr.counts_in_software()
        && attr.samples(SampleType::PERIOD)
    {
        warn!(
            "with -P the kernel samples every occurrence of {name}; drop -P to keep the period of {}",
            attr.period_or_freq
        );
        attr.period_or_freq = 1;
    }
    Ok(())
}

fn set_rate(attr: &mut Attr, rate: Rate) {
    let highest = || highest_sample_rate().unwrap_or(ASSUMED_HIGHEST_RATE);
    attr.period_or_freq = match rate {
        Rate::Period(period) => period,
        Rate::MaxFrequency => highest(),
        Rate::Frequency(wanted) if wanted <= highest() => wanted,
        Rate::Frequency(wanted) => {
            warn!(
                "sampling at {} Hz, not {wanted}: raise kernel.perf_event_max_sample_rate for more",
                highest()
            );
            highest()
        }
    };
    if !matches!(rate, Rate::Period(_)) {
        attr.flags |= Flags::FREQ;
        attr.sample_type |= SampleType::PERIOD;
    }
}

//! The default title of a flame graph.

use foldhash::HashMap;

use crate::calendar;
use crate::format::Header;
use crate::format::event_kind::SampleRole;
use crate::format::features::Feature;
use crate::profile::collect::Profile;
use crate::text::{first_few, printable, short_time, shortened};

const MAX_SUBJECT_CHARS: usize = 56;
/// With any of these flags, the command is not the target and only sets how long to record.
const TARGET_FLAGS: [&str; 12] = [
    "-p",
    "-t",
    "-u",
    "-a",
    "-C",
    "-G",
    "--pid",
    "--tid",
    "--uid",
    "--all-cpus",
    "--cpu",
    "--cgroup",
];

/// Finds the profiled command in the profiler's own command line. Without a `--`, it starts at the
/// first word that matches one of `threads`, the names of the sampled threads.
fn command<'a>(words: &'a [String], threads: &[&[u8]]) -> Option<&'a [String]> {
    let is_sampled = |word: &String| {
        let name = word.rsplit('/').next().unwrap_or_default().as_bytes();
        threads.contains(&&name[..name.len().min(15)])
    };
    let (_, words) = words.split_first()?;
    let start = words.iter().position(|word| word == "--").map(|dashes| dashes + 1);
    let (flags, command) = words.split_at(start.or_else(|| words.iter().position(is_sampled))?);
    let is_target = |word: &String| {
        TARGET_FLAGS.iter().any(|flag| {
            word.starts_with(flag) && (flag.len() == 2 || word.split('=').next() == Some(flag))
        })
    };
    (!command.is_empty() && !flags.iter().any(is_target)).then_some(command)
}

/// A title with the command (or else the busiest threads), the host, the date and the duration. The
/// last two are those of [`super::ChosenEvent::extent`].
pub fn title(header: &Header, profile: &Profile, (first, length): (u64, u64)) -> String {
    // Running counts before waiting, of which idle threads have the most.
    let mut periods = HashMap::<_, [u64; 2]>::default();
    for bucket in profile.buckets() {
        let periods = periods.entry(profile.machine.comm(bucket.context.comm)).or_default();
        let period = &mut periods[usize::from(bucket.context.role == SampleRole::OffCpu)];
        *period = period.saturating_add(bucket.weight.period);
    }
    let mut threads = Vec::from_iter(periods.keys().copied());
    threads.sort_by_key(|name| (std::cmp::Reverse(periods[name]), *name));
    let features = &header.features;
    let subject = match command(&features.command_line, &threads) {
        Some(words) => {
            let program = words[0].rsplit('/').next().unwrap_or_default();
            printable((program.to_owned() + &words.join(" ")[words[0].len()..]).as_bytes()).into()
        }
        None => match &threads[..] {
            [first, others @ ..] if others.len() > 2 => {
                format!("{} and {} more", printable(first), others.len())
            }
            _ => first_few(threads.iter().map(|name| printable(name))),
        },
    };
    let host = features
        .text(Feature::HOSTNAME)
        .map(|host| format!(" on {}", shortened(&printable(host.as_bytes()), 32)));
    let date = features
        .wall_clock(first)
        .map(|wall| format!(", {}", calendar::date_time_and_zone(wall, 0)));
    let subject = shortened(&subject, MAX_SUBJECT_CHARS);
    let length = short_time(length);
    format!("{subject}{}{}, {length}", host.unwrap_or_default(), date.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_in_the_title_unless_it_only_sets_the_duration() {
        let found = |line: &str| {
            let words = Vec::from_iter(line.split(' ').map(String::from));
            command(&words, &[b"server", b"sleep"]).map(|words| words.join(" "))
        };
        assert_eq!(found("recorder record -g -- make -p 2").unwrap(), "make -p 2");
        assert_eq!(found("perf record --call-graph dwarf ./server -a").unwrap(), "./server -a");
        for line in [
            "recorder record -a -- sleep 1",
            "perf record -p12 sleep 1",
            "recorder flamegraph --pid=3",
        ] {
            assert_eq!(found(line), None, "{line}");
        }
    }
}

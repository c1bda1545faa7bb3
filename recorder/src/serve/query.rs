//! Parses and checks the parameters of a request for a profile. An invalid request is refused here,
//! before the client has waited for any samples.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use recorder_common::field::Field;

use super::targets::OTHER;
use super::times;
use crate::filter::mentions;
use crate::filter::predicate::Predicate;
use crate::format::Header;
use crate::format::event_kind::EventKind;
use crate::format::event_kind::SampleRole;
use crate::format::event_name::{ALLOC, HEAP};
use crate::format::event_name::{WAITS, split_core_pmu};
use crate::format::labels::Selector;
use crate::host::clock::Clock;
use crate::machine::owner::Service;
use crate::pipeline::filter::compile;
use crate::profile::labels::LabelChoice;
use crate::profile::trim::Trim;
use crate::quantity;
use crate::text::{short_time, shortened};
use crate::views::export::choose_events;

const MAX_FILTER_BYTES: usize = 2048;
const MAX_FILTER_TESTS: usize = 32;

const LABELS_ARE_PRIVATE: &str = "labels are copied from the memory of other users' processes; ask as root, or start with --token-file";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileKind {
    OnCpu,
    OffCpu,
    Heap,
    Allocs,
    FlameGraph,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeRange {
    /// `seconds=`: from now on, so the client waits.
    Next(Duration),
    /// `last=`: up to now.
    Last(Duration),
    /// `from=` and perhaps `to=`, by the monotonic clock.
    Between(u64, Option<u64>),
    /// The whole window, and all blocks that are in use, however old.
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub profile_kind: ProfileKind,
    pub time_range: TimeRange,
    /// If `None`, [`crate::views::export::OneEvent`] chooses the event.
    pub event: Option<String>,
    pub filters: Vec<String>,
    /// A [`Service::key`], or [`OTHER`].
    pub service: Option<String>,
    /// Whether a pprof profile's rare stacks are merged until it fits the size limits of collectors
    /// such as Pyroscope.
    pub merges_rare_stacks: bool,
    /// Whether the profile has samples of `heap`.
    pub has_heap: bool,
    pub labels: LabelChoice,
    /// See [`ServerConfig::shows_labels`].
    pub shows_labels: bool,
    pub trim: Trim,
}

/// What a query is checked against: the recorded events, and what the server allows.
pub struct ServerConfig<'a> {
    pub header: &'a Header,
    /// The window's length, which is the most that a request can ask for.
    pub window_length: Duration,
    /// Whether filters may test addresses, or tracepoint fields, which may hold pointers. Such a
    /// filter would reveal to a user of `--allow-user` where the kernel and other users' code are
    /// mapped.
    pub allows_address_filters: bool,
    /// Whether the client may see labels, or test them.
    pub shows_labels: bool,
}

/// A request's parameters, as text.
#[derive(Default)]
struct Parameters {
    seconds: Option<String>,
    last: Option<String>,
    event: Option<String>,
    service: Option<String>,
    merge: Option<String>,
    by: Option<String>,
    from: Option<String>,
    to: Option<String>,
    root: Option<String>,
    native: Option<String>,
    hidden: Vec<String>,
    filters: Vec<String>,
}

impl Parameters {
    fn parse(text: &str) -> Result<Self> {
        let mut all = Self::default();
        for (key, value) in form_urlencoded::parse(text.as_bytes()) {
            let slot = match &*key {
                "seconds" => &mut all.seconds,
                "last" => &mut all.last,
                "event" => &mut all.event,
                "service" => &mut all.service,
                "merge" => &mut all.merge,
                "by" => &mut all.by,
                "from" => &mut all.from,
                "to" => &mut all.to,
                "root" => &mut all.root,
                "native" => &mut all.native,
                "hide" => {
                    all.hidden.push(value.into_owned());
                    continue;
                }
                "filter" => {
                    all.filters.push(value.into_owned());
                    continue;
                }
                _ => bail!(
                    "unknown parameter `{}`; use seconds, last, from, to, filter, event, service, by, hide, \
                     root, native or merge, and write a filter's `&` as %26",
                    shortened(&key, 40)
                ),
            };
            let first = slot.get_or_insert_with(|| value.to_string());
            // Collectors append their own `seconds` to the user's, and Go's server uses the first.
            ensure!(*first == value || key == "seconds", "`{key}` has two values; give it one");
        }
        Ok(all)
    }
}

impl Query {
    pub fn parse(profile_kind: ProfileKind, text: &str, server: &ServerConfig) -> Result<Self> {
        let Parameters {
            seconds,
            last,
            from,
            to,
            event,
            service,
            merge,
            by,
            root,
            native,
            hidden,
            mut filters,
        } = Parameters::parse(text)?;
        let time_range = match (seconds, last, profile_kind) {
            (None, None, _) if from.is_some() || to.is_some() => between(from, to)?,
            _ if from.is_some() || to.is_some() => {
                bail!("`from` and `to` exclude `seconds` and `last`; give one kind")
            }
            (Some(_), Some(_), _) => bail!("`seconds` and `last` exclude each other; give one"),
            (Some(text), None, _) => TimeRange::Next(server.duration("seconds", &text)?),
            (None, Some(text), _) => TimeRange::Last(server.duration("last", &text)?),
            (None, None, ProfileKind::Heap | ProfileKind::Allocs) => TimeRange::All,
            (None, None, ProfileKind::FlameGraph) if server.shows_heap(event.as_deref()) => {
                TimeRange::All
            }
            (None, None, ProfileKind::FlameGraph) => {
                TimeRange::Last(Duration::from_secs(60).min(server.window_length))
            }
            (None, None, _) => TimeRange::Next(Duration::from_secs(30).min(server.window_length)),
        };
        ensure!(
            service.as_deref().is_none_or(|key| key == OTHER || Service::is_key(key)),
            "give `service` a unit such as nginx.service, a container's whole id, or `{OTHER}`; \
             /targets lists them"
        );
        let merges_rare_stacks = match (merge.as_deref(), profile_kind) {
            (Some(_), ProfileKind::FlameGraph) => bail!("the page merges no stacks; drop `merge`"),
            (None | Some("yes"), _) => true,
            (Some("no"), _) => false,
            (Some(_), _) => bail!("give `merge` either yes or no"),
        };
        let trim = trim(profile_kind, hidden, root, native)?;
        filters.extend(trim.filter());
        server.check_filters(&filters)?;
        let event = server.event(profile_kind, event)?;
        let labels = server.labels(profile_kind, by)?;
        let has_heap = server.shows_heap(if profile_kind == ProfileKind::Allocs {
            Some(HEAP)
        } else {
            event.as_deref()
        });
        Ok(Self {
            has_heap,
            profile_kind,
            time_range,
            event,
            filters,
            service,
            merges_rare_stacks,
            labels,
            shows_labels: server.shows_labels,
            trim,
        })
    }
}

fn between(from: Option<String>, to: Option<String>) -> Result<TimeRange> {
    let from = times::parse("from", &from.context("`to` needs a start; add `from`")?)?;
    let to = to.map(|to| times::parse("to", &to)).transpose()?;
    let now = Clock::MONOTONIC.now_ns();
    ensure!(
        from.max(to.unwrap_or(0)) <= now,
        "that time is yet to come; it is {} here, and `seconds` waits for samples",
        times::date_of(now)
    );
    ensure!(to.is_none_or(|to| from < to || to == 0), "`from` is not before `to`; swap them");
    Ok(TimeRange::Between(from, to))
}

fn trim(
    kind: ProfileKind,
    hidden: Vec<String>,
    root: Option<String>,
    native: Option<String>,
) -> Result<Trim> {
    ensure!(
        hidden.len() <= MAX_FILTER_TESTS && hidden.concat().len() <= MAX_FILTER_BYTES,
        "a request has at most {MAX_FILTER_TESTS} of `hide`, with {MAX_FILTER_BYTES} bytes in all; use a glob"
    );
    let hidden =
        hidden.iter().map(|text| Trim::pattern(text).map_err(|why| anyhow!("`hide`: {why}")));
    let hides_runtime = match native.as_deref() {
        None => kind == ProfileKind::FlameGraph,
        Some("yes") => false,
        Some("no") => true,
        Some(_) => bail!("give `native` either yes or no"),
    };
    Ok(Trim { hidden: hidden.collect::<Result<_>>()?, root, hides_runtime })
}

impl ServerConfig<'_> {
    fn shows_heap(&self, event: Option<&str>) -> bool {
        let heap = self.header.events.of_kind(EventKind::Heap);
        choose_events(self.header, event).is_ok_and(|chosen| heap == Some(chosen[0]))
    }

    fn duration(&self, key: &str, text: &str) -> Result<Duration> {
        let duration = quantity::duration(text).filter(|it| !it.is_zero());
        let duration =
            duration.with_context(|| format!("give `{key}` a time above 0, such as 30 or 5m"))?;
        ensure!(
            duration <= self.window_length,
            "`{key}` is longer than the window of {}; ask for less, or start with a longer --window",
            short_time(self.window_length.as_nanos() as u64)
        );
        Ok(duration)
    }

    fn event(&self, profile_kind: ProfileKind, named: Option<String>) -> Result<Option<String>> {
        let events = &self.header.events;
        let name = match (profile_kind, named) {
            (ProfileKind::OffCpu, Some(_)) => bail!("this path is for waits alone; drop `event`"),
            (ProfileKind::OffCpu, None) => {
                ensure!(events.waits().is_some(), "waits are not recorded; start with --off-cpu");
                Some(WAITS.into())
            }
            (ProfileKind::Heap | ProfileKind::Allocs, Some(_)) => {
                bail!("this path is for allocations alone; drop `event`")
            }
            (ProfileKind::Heap, None) => {
                ensure!(
                    events.of_kind(EventKind::Heap).is_some(),
                    "the heap is not recorded; start with --heap"
                );
                Some(HEAP.into())
            }
            (ProfileKind::Allocs, None) => {
                ensure!(
                    events.of_kind(EventKind::Alloc).is_some(),
                    "allocations are not recorded; start with --allocs or --heap"
                );
                Some(ALLOC.into())
            }
            (ProfileKind::OnCpu, None) => {
                let first = (events.iter())
                    .find(|it| !it.attr.is_dummy() && it.attr.role() == SampleRole::OnCpu);
                let first =
                    first.context(match events.waits() {
                    Some(_) => "only waits are recorded; ask for /debug/pprof/offcpu",
                    None => "only allocations are recorded; ask for /debug/pprof/allocs, or start with -e cpu-clock too",
                })?;
                // A hybrid CPU has a copy of the event for each type of core. Only the name without
                // the PMU selects them all.
                Some(split_core_pmu(&first.name).map_or(first.name.clone(), |parts| parts.1))
            }
            (_, named) => named,
        };
        choose_events(self.header, name.as_deref()).ok().with_context(|| {
            let sampled = events.iter().filter(|event| !event.attr.is_dummy());
            let names = Vec::from_iter(sampled.map(|event| event.name.as_str()));
            format!("there is no such event; give `event` one of {}", names.join(", "))
        })?;
        Ok(name)
    }

    fn labels(&self, profile_kind: ProfileKind, by: Option<String>) -> Result<LabelChoice> {
        Ok(match (by.as_deref(), profile_kind) {
            (Some(_), kind) if kind != ProfileKind::FlameGraph => {
                bail!("pprof gets every label; drop `by`")
            }
            (None, _) if !self.shows_labels => LabelChoice::None,
            (None, ProfileKind::FlameGraph) => LabelChoice::First,
            (None, _) => LabelChoice::All,
            (Some("comm"), _) => LabelChoice::None,
            (Some(name), _) => {
                ensure!(self.shows_labels, LABELS_ARE_PRIVATE);
                Selector::named(name, &self.header.labels).map_err(|why| anyhow!(why))?;
                LabelChoice::Named(vec![name.into()])
            }
        })
    }

    fn check_filters(&self, texts: &[String]) -> Result<()> {
        ensure!(
            texts.iter().map(String::len).sum::<usize>() <= MAX_FILTER_BYTES,
            "a request's filter is at most {MAX_FILTER_BYTES} bytes long; shorten it"
        );
        ensure!(
            !mentions(texts, "uid") && !mentions(texts, "gid"),
            "samples do not contain `uid` or `gid`; give that term to --filter when starting"
        );
        for filter in compile(texts, self.header)?.into_iter().flatten() {
            ensure!(
                filter.terms().count() + filter.facts().count() <= MAX_FILTER_TESTS,
                "a request's filter has at most {MAX_FILTER_TESTS} tests; use a glob or a range"
            );
            let tests_labels = filter.facts().any(|(_, test)| matches!(test, Predicate::Label(_)));
            ensure!(self.shows_labels || !tests_labels, LABELS_ARE_PRIVATE);
            let is_tracepoint_test =
                |(_, test): (u8, &Predicate)| matches!(test, Predicate::Field(..));
            let may_find_addresses =
                filter.terms().any(|term| matches!(term.field, Field::Ip | Field::Addr))
                    || filter.facts().any(is_tracepoint_test);
            ensure!(
                self.allows_address_filters || !may_find_addresses,
                "a test of an address or of a tracepoint's field needs a token; start with --token-file"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Script;

    fn parse(profile_kind: ProfileKind, text: &str) -> Result<Query, String> {
        let header = &Script::default().header;
        let window_length = Duration::from_secs(900);
        let server = ServerConfig {
            header,
            window_length,
            allows_address_filters: false,
            shows_labels: false,
        };
        Query::parse(profile_kind, text, &server).map_err(|error| error.to_string())
    }

    #[test]
    fn times_and_filters_are_read_as_browsers_and_collectors_write_them() {
        let time_range = |profile_kind, text| parse(profile_kind, text).unwrap().time_range;
        assert_eq!(time_range(ProfileKind::OnCpu, ""), TimeRange::Next(Duration::from_secs(30)));
        assert_eq!(
            time_range(ProfileKind::OnCpu, "seconds=14&"),
            TimeRange::Next(Duration::from_secs(14))
        );
        let repeated = "seconds=5&seconds=14&seconds=14";
        assert_eq!(
            time_range(ProfileKind::OnCpu, repeated),
            TimeRange::Next(Duration::from_secs(5))
        );
        assert_eq!(
            time_range(ProfileKind::OnCpu, "last=15m"),
            TimeRange::Last(Duration::from_secs(900))
        );
        assert_eq!(
            time_range(ProfileKind::FlameGraph, ""),
            TimeRange::Last(Duration::from_secs(60))
        );
        let filters = parse(ProfileKind::FlameGraph, "filter=comm==a&filter=pid+%3C+9%26%26tid>1")
            .unwrap()
            .filters;
        assert_eq!(filters, ["comm==a", "pid < 9&&tid>1"]);
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let many = format!(
            "filter=pid+in+{{{}}}",
            Vec::from_iter((0..33).map(|n| (2 * n).to_string())).join(",")
        );
        let cases = [
            ("seconds=0", "above 0"),
            ("seconds=-1", "above 0"),
            ("last=99999999999999999999", "above 0"),
            ("last=16m", "longer than the window"),
            ("seconds=1&last=1", "exclude each other"),
            ("last=1&last=2", "`last` has two values"),
            ("from=14:03", "a date with its zone"),
            ("to=2020-01-01T00:00Z", "add `from`"),
            ("from=2999-01-01T00:00+01:00", "yet to come"),
            ("from=2020-01-01T00:00Z&last=1", "give one kind"),
            ("hide=", "a pattern such as"),
            ("native=1", "yes or no"),
            ("service=nginx", "such as nginx.service"),
            ("merge=0", "yes or no"),
            ("second=1", "unknown parameter `second`"),
            ("event=cycles", "no such event"),
            ("filter=", "bad filter"),
            ("filter=com==a", "did you mean `comm`"),
            ("filter=uid==0", "when starting"),
            ("filter=sample.IP>1", "needs a token"),
            (&many, "32 tests"),
            (&format!("filter=sym=={}", "a".repeat(2048)), "2048 bytes"),
        ];
        for (text, cause) in cases {
            let refusal = parse(ProfileKind::OnCpu, text).unwrap_err();
            assert!(refusal.contains(cause), "{text}: {refusal}");
        }
        assert!(parse(ProfileKind::OffCpu, "").unwrap_err().contains("--off-cpu"));
    }
}

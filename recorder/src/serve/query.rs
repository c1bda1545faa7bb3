//! What a request for a profile asks for. All that can be refused is refused here, before any wait.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use recorder_common::field::Field;

use super::targets::OTHER;
use crate::filter::mentions;
use crate::filter::predicate::Predicate;
use crate::format::Header;
use crate::format::event_kind::SampleRole;
use crate::format::event_name::{WAITS, split_core_pmu};
use crate::machine::owner::Service;
use crate::pipeline::filter::compile;
use crate::quantity;
use crate::text::{short_time, shortened};
use crate::views::export::choose;

const MAX_FILTER_BYTES: usize = 2048;
const MAX_FILTER_TESTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Running,
    Waiting,
    Page,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    Next(Duration),
    Last(Duration),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub product: Product,
    pub span: Span,
    /// `None` leaves it to [`crate::views::export::OneEvent`].
    pub event: Option<String>,
    pub filters: Vec<String>,
    /// A [`Service::key`], or [`OTHER`].
    pub service: Option<String>,
    /// Whether the profile must fit the collectors' limits.
    pub merges_rare_stacks: bool,
}

/// What the agent has to offer.
pub struct Offer<'a> {
    pub header: &'a Header,
    pub longest: Duration,
    /// A filter on an address would show a user of `--allow-user` where the kernel and others'
    /// code lie.
    pub shows_addresses: bool,
}

/// A request's parameters, as text.
#[derive(Default)]
struct Parameters {
    seconds: Option<String>,
    last: Option<String>,
    event: Option<String>,
    service: Option<String>,
    merge: Option<String>,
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
                "filter" => {
                    all.filters.push(value.into_owned());
                    continue;
                }
                _ => bail!(
                    "unknown parameter `{}`; use seconds, last, filter, event, service or merge, \
                     and write a filter's `&` as %26",
                    shortened(&key, 40)
                ),
            };
            let first = slot.get_or_insert_with(|| value.to_string());
            // Collectors add their own `seconds` after the user's, and Go takes the first.
            ensure!(*first == value || key == "seconds", "`{key}` has two values; give it one");
        }
        Ok(all)
    }
}

impl Query {
    pub fn parse(product: Product, text: &str, offer: &Offer) -> Result<Self> {
        let Parameters { seconds, last, event, service, merge, filters } = Parameters::parse(text)?;
        let span = match (seconds, last, product) {
            (Some(_), Some(_), _) => bail!("`seconds` and `last` exclude each other; give one"),
            (Some(text), None, _) => Span::Next(offer.duration("seconds", &text)?),
            (None, Some(text), _) => Span::Last(offer.duration("last", &text)?),
            (None, None, Product::Page) => Span::Last(Duration::from_secs(60).min(offer.longest)),
            (None, None, _) => Span::Next(Duration::from_secs(30).min(offer.longest)),
        };
        ensure!(
            service.as_deref().is_none_or(|key| key == OTHER || Service::is_key(key)),
            "give `service` a unit such as nginx.service, a container's whole id, or `{OTHER}`; \
             /targets lists them"
        );
        let merges_rare_stacks = match (merge.as_deref(), product) {
            (Some(_), Product::Page) => bail!("the page merges no stacks; drop `merge`"),
            (None | Some("yes"), _) => true,
            (Some("no"), _) => false,
            (Some(_), _) => bail!("give `merge` either yes or no"),
        };
        offer.check_filters(&filters)?;
        let event = offer.event(product, event)?;
        Ok(Self { product, span, event, filters, service, merges_rare_stacks })
    }
}

impl Offer<'_> {
    fn duration(&self, key: &str, text: &str) -> Result<Duration> {
        let duration = quantity::duration(text).filter(|it| !it.is_zero());
        let duration =
            duration.with_context(|| format!("give `{key}` a time above 0, such as 30 or 5m"))?;
        ensure!(
            duration <= self.longest,
            "`{key}` is longer than the window of {}; ask for less, or start with a longer --window",
            short_time(self.longest.as_nanos() as u64)
        );
        Ok(duration)
    }

    fn event(&self, product: Product, named: Option<String>) -> Result<Option<String>> {
        let mut sampled = self.header.events.iter().filter(|event| !event.attr.is_dummy());
        let name = match (product, named) {
            (Product::Waiting, Some(_)) => bail!("this path is for waits alone; drop `event`"),
            (Product::Waiting, None) => {
                ensure!(
                    sampled.any(|it| it.attr.role() == SampleRole::OffCpu),
                    "waits are not recorded; start with --off-cpu"
                );
                Some(WAITS.into())
            }
            (Product::Running, None) => {
                let first = sampled.find(|it| it.attr.role() != SampleRole::OffCpu);
                let first =
                    first.context("only waits are recorded; ask for /debug/pprof/offcpu")?;
                // The copies for each type of core are taken together only by their common name.
                Some(split_core_pmu(&first.name).map_or(first.name.clone(), |parts| parts.1))
            }
            (_, named) => named,
        };
        choose(self.header, name.as_deref()).ok().with_context(|| {
            let sampled = self.header.events.iter().filter(|event| !event.attr.is_dummy());
            let names = Vec::from_iter(sampled.map(|event| event.name.as_str()));
            format!("there is no such event; give `event` one of {}", names.join(", "))
        })?;
        Ok(name)
    }

    fn check_filters(&self, texts: &[String]) -> Result<()> {
        ensure!(
            texts.iter().map(String::len).sum::<usize>() <= MAX_FILTER_BYTES,
            "a request's filter is at most {MAX_FILTER_BYTES} bytes long; shorten it"
        );
        ensure!(
            !mentions(texts, "uid") && !mentions(texts, "gid"),
            "no sample records `uid` or `gid`; give that term to --filter when starting"
        );
        for filter in compile(texts, self.header)?.into_iter().flatten() {
            ensure!(
                filter.terms().count() + filter.facts().count() <= MAX_FILTER_TESTS,
                "a request's filter has at most {MAX_FILTER_TESTS} tests; use a glob"
            );
            let is_of_fields = |(_, test): (u8, &Predicate)| matches!(test, Predicate::Field(..));
            let may_find_addresses =
                filter.terms().any(|term| matches!(term.field, Field::Ip | Field::Addr))
                    || filter.facts().any(is_of_fields);
            ensure!(
                self.shows_addresses || !may_find_addresses,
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

    fn parse(product: Product, text: &str) -> Result<Query, String> {
        let (header, longest) = (&Script::default().header, Duration::from_secs(900));
        let offer = Offer { header, longest, shows_addresses: false };
        Query::parse(product, text, &offer).map_err(|error| error.to_string())
    }

    #[test]
    fn times_and_filters_are_read_as_browsers_and_collectors_write_them() {
        let span = |product, text| parse(product, text).unwrap().span;
        assert_eq!(span(Product::Running, ""), Span::Next(Duration::from_secs(30)));
        assert_eq!(span(Product::Running, "seconds=14&"), Span::Next(Duration::from_secs(14)));
        let repeated = "seconds=5&seconds=14&seconds=14";
        assert_eq!(span(Product::Running, repeated), Span::Next(Duration::from_secs(5)));
        assert_eq!(span(Product::Running, "last=15m"), Span::Last(Duration::from_secs(900)));
        assert_eq!(span(Product::Page, ""), Span::Last(Duration::from_secs(60)));
        let filters =
            parse(Product::Page, "filter=comm==a&filter=pid+%3C+9%26%26tid>1").unwrap().filters;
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
            let refusal = parse(Product::Running, text).unwrap_err();
            assert!(refusal.contains(cause), "{text}: {refusal}");
        }
        assert!(parse(Product::Waiting, "").unwrap_err().contains("--off-cpu"));
    }
}

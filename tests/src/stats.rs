//! The figures that `report` prints.

use serde_json::Value;

/// The flags, for recorder and for perf, that give the table which [`parse_functions`] reads.
pub const BY_FUNCTION: &str = "--stdio -n --no-children --sort sym";

/// The ledger, from `report --stats --json`.
#[derive(Debug)]
pub struct Stats {
    pub events: Vec<EventStats>,
    pub side_band_lost: u64,
    pub finished: bool,
}

#[derive(Debug)]
pub struct EventStats {
    pub name: String,
    pub filter: Option<String>,
    pub kept: u64,
    pub filtered: u64,
    pub filtered_in_kernel: u64,
    pub filtered_in_userspace: u64,
    pub undecided: u64,
    pub undecided_dropped: u64,
    pub undecided_by_cause: Value,
    /// The number of cut stacks for each cause that occurred.
    pub cut_stacks: Vec<(String, u64)>,
    pub lost: u64,
    pub overwritten: u64,
    pub throttled: u64,
    pub missed_ticks: u64,
    pub kept_period: u64,
    pub filtered_period: u64,
    pub count: Option<u64>,
}

impl Stats {
    pub fn parse(json: &str) -> Self {
        let stats: Value = serde_json::from_str(json).unwrap();
        Self {
            events: stats["events"].as_array().unwrap().iter().map(EventStats::parse).collect(),
            side_band_lost: stats["side_band_lost"].as_u64().unwrap(),
            finished: stats["finished"].as_bool().unwrap(),
        }
    }

    #[track_caller]
    pub fn only_event(mut self) -> EventStats {
        assert_eq!(self.events.len(), 1, "{self:?}");
        self.events.remove(0)
    }
}

impl EventStats {
    fn parse(event: &Value) -> Self {
        let number = |key: &str| event[key].as_u64().unwrap_or_else(|| panic!("no {key}: {event}"));
        let causes = event["cut_stacks"].as_object().unwrap().iter();
        Self {
            name: event["name"].as_str().unwrap().to_owned(),
            filter: event["filter"].as_str().map(str::to_owned),
            kept: number("kept"),
            filtered: number("filtered"),
            filtered_in_kernel: number("filtered_in_kernel"),
            filtered_in_userspace: number("filtered_in_userspace"),
            undecided: number("undecided"),
            undecided_dropped: number("undecided_dropped"),
            undecided_by_cause: event["undecided_by_cause"].clone(),
            cut_stacks: causes
                .map(|(cause, count)| (cause.clone(), count.as_u64().unwrap()))
                .filter(|cut| cut.1 > 0)
                .collect(),
            lost: number("lost"),
            overwritten: number("overwritten"),
            throttled: number("throttled"),
            missed_ticks: number("missed_ticks"),
            kept_period: number("kept_period"),
            filtered_period: number("filtered_period"),
            count: event["count"].as_u64(),
        }
    }

    pub fn cut(&self, cause: &str) -> u64 {
        self.cut_stacks.iter().filter(|cut| cut.0 == cause).map(|cut| cut.1).sum()
    }

    /// Checks that the ledger accounts for every occurrence of the event exactly once. The event's
    /// period must be 1.
    #[track_caller]
    pub fn assert_balanced(&self) {
        let accounted = self.kept + self.overwritten + self.filtered + self.lost;
        assert_eq!(Some(accounted), self.count, "{self:?}");
    }
}

/// Reads rows such as `99.00%  1200  [.] main`.
pub fn parse_functions(report: &str) -> Vec<(String, u64)> {
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [share, samples, "[.]" | "[k]", name, ..] if share.ends_with('%') => {
            Some((name.to_owned(), samples.parse().unwrap()))
        }
        _ => None,
    };
    report.lines().filter_map(row).collect()
}

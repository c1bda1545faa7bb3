//! The table of results, and the verdict on each row.

/// The quartiles of a series of figures.
pub struct Spread {
    low: f64,
    median: f64,
    high: f64,
}

impl Spread {
    pub fn of(mut figures: Vec<f64>) -> Self {
        figures.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| figures[figures.len() * quarter / 4]);
        Self { low, median, high }
    }

    fn describe(&self, unit: &str) -> String {
        format!("{:.1} {unit} ({:.1}-{:.1})", self.median, self.low, self.high)
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The ratio of the medians is at most this.
    AtMost(f64),
    /// No worse than perf. Two equal tools would miss a ratio of 1 every other time, so this is
    /// missed only when the middle halves of the two series do not overlap.
    NoWorse,
    /// Shown for context.
    None,
}

pub struct Row {
    pub unit: &'static str,
    pub target: Target,
    pub recorder: Spread,
    pub perf: Spread,
}

pub fn print_heading(runs: u16) {
    println!("Medians of {runs} interleaved runs, with the quartiles in brackets.\n");
    println!("{:<28}{:<28}{:<28}{:<7}target", "case", "recorder", "perf", "ratio");
}

impl Row {
    fn ratio(&self) -> f64 {
        self.recorder.median / self.perf.median
    }

    pub fn is_missed(&self) -> bool {
        match self.target {
            Target::AtMost(limit) => self.ratio() > limit,
            Target::NoWorse => self.recorder.low > self.perf.high,
            Target::None => false,
        }
    }

    pub fn print(&self, name: &str) {
        let verdict = if self.is_missed() { "MISSED" } else { "met" };
        let target = match self.target {
            Target::AtMost(limit) => format!("{limit:.2} {verdict}"),
            Target::NoWorse if self.ratio() > 1.0 && !self.is_missed() => {
                "1.00 within noise".into()
            }
            Target::NoWorse => format!("1.00 {verdict}"),
            Target::None => "-".into(),
        };
        let [ours, theirs] = [&self.recorder, &self.perf].map(|spread| spread.describe(self.unit));
        println!("{name:<28}{ours:<28}{theirs:<28}{:<7.2}{target}", self.ratio());
    }
}

//! The table of results, and whether each row meets its target.

/// The quartiles of a series of figures.
pub struct Quartiles {
    low: f64,
    median: f64,
    high: f64,
}

impl Quartiles {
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
    MaxRatio(f64),
    /// The ratio of the medians is at least this.
    MinRatio(f64),
    /// No worse than perf. Two equal tools would exceed a ratio of 1 half the time, so this is
    /// missed only if recorder's lower quartile is above perf's upper quartile.
    NoWorse,
    /// recorder's own median is at most this.
    MaxValue(f64),
    /// Met if either `MaxValue` this limit or `NoWorse` is met.
    WithinOrNoWorse(f64),
    /// No target: the row is shown only for context.
    None,
}

pub struct Row {
    pub unit: &'static str,
    pub target: Target,
    pub recorder: Quartiles,
    /// The figures to compare with, usually perf's. `None` if there is no equivalent, or if perf
    /// would take minutes or gigabytes.
    pub perf: Option<Quartiles>,
}

pub fn print_heading(runs: u16) {
    println!("Medians of up to {runs} interleaved runs, with the quartiles in brackets.\n");
    println!("{:<28}{:<28}{:<32}{:<7}target", "case", "recorder", "perf, or as named", "ratio");
}

impl Row {
    /// A row with a single measurement of recorder, and nothing to compare it with.
    pub fn single(unit: &'static str, target: Target, figure: f64) -> Self {
        Self { unit, target, recorder: Quartiles::of(vec![figure]), perf: None }
    }

    fn is_worse(&self) -> bool {
        self.perf.as_ref().is_some_and(|perf| self.recorder.low > perf.high)
    }

    fn ratio(&self) -> f64 {
        self.perf.as_ref().map_or(f64::NAN, |perf| self.recorder.median / perf.median)
    }

    pub fn is_missed(&self) -> bool {
        match self.target {
            Target::MaxRatio(limit) => self.ratio() > limit,
            Target::MinRatio(limit) => self.ratio() < limit,
            Target::NoWorse => self.is_worse(),
            Target::WithinOrNoWorse(limit) => self.recorder.median > limit && self.is_worse(),
            Target::MaxValue(limit) => self.recorder.median > limit,
            Target::None => false,
        }
    }

    pub fn print(&self, name: &str) {
        let verdict = if self.is_missed() { "MISSED" } else { "met" };
        let target = match self.target {
            Target::MaxRatio(limit) => format!("{limit:.3} {verdict}"),
            Target::MinRatio(limit) => format!("at least {limit:.2} {verdict}"),
            Target::MaxValue(limit) => format!("{limit} {} {verdict}", self.unit),
            Target::WithinOrNoWorse(limit) => format!("{limit} {} or 1.00 {verdict}", self.unit),
            Target::NoWorse if self.ratio() > 1.0 && !self.is_missed() => {
                "1.00 within noise".into()
            }
            Target::NoWorse => format!("1.00 {verdict}"),
            Target::None => "-".into(),
        };
        let ours = self.recorder.describe(self.unit);
        let (theirs, ratio) = match &self.perf {
            Some(perf) if perf.median == 0.0 => (perf.describe(self.unit), "-".into()),
            Some(perf) => (perf.describe(self.unit), format!("{:.3}", self.ratio())),
            None => ("-".into(), "-".into()),
        };
        println!("{name:<28}{ours:<28}{theirs:<32}{ratio:<7}{target}");
    }
}

//! Function names in Python, Node and Java.

mod compiled;
mod dumps;
mod harmlessness;
mod python;

use std::fs;

use recorder_tests::sandbox::Sandbox;

fn write(sandbox: &Sandbox, name: &str, text: &str) {
    fs::write(sandbox.path(name), text).unwrap();
}

/// Folded stacks: the frames of each, root first, and its weight.
struct Stacks(Vec<(Vec<String>, f64)>);

impl Stacks {
    fn parse(folded: &str) -> Self {
        let stack = |line: &str| {
            let (frames, weight) = line.rsplit_once(' ').unwrap();
            (frames.split(';').map(String::from).collect(), weight.parse().unwrap())
        };
        Self(folded.lines().map(stack).collect())
    }

    #[track_caller]
    fn of(sandbox: &Sandbox, flags: &str) -> Self {
        Self::parse(
            &sandbox.run(&format!("recorder export --format folded {flags}")).succeeds().stdout,
        )
    }

    /// Sums the weights of the stacks whose frames contain these words, in this order.
    fn under(&self, words: &[&str]) -> f64 {
        let has_all = |frames: &[String]| {
            let mut rest = frames.iter();
            words.iter().all(|word| rest.any(|frame| frame.contains(word)))
        };
        self.0.iter().filter(|(frames, _)| has_all(frames)).map(|(_, weight)| weight).sum()
    }

    /// Returns the share of each of a `split` program's three functions in their combined weight.
    fn split(&self) -> [f64; 3] {
        let weights = ["sixty", "thirty", "ten"].map(|name| {
            let is_named = |frame: &String| {
                frame.split(|c: char| !c.is_alphanumeric()).any(|word| word == name)
            };
            self.0.iter().filter(|it| it.0.iter().any(is_named)).map(|it| it.1).sum::<f64>()
        });
        weights.map(|weight| weight / weights.iter().sum::<f64>())
    }
}

#[track_caller]
fn assert_near(found: [f64; 3], expected: [f64; 3], tolerance: f64, what: &str) {
    let is_near = found.iter().zip(expected).all(|(found, it)| (found - it).abs() <= tolerance);
    assert!(is_near, "{what}: {found:?} is not {expected:?}");
}

const SPLIT: [f64; 3] = [0.6, 0.3, 0.1];

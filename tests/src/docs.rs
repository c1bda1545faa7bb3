//! Extracts commands and configurations from the docs, so that tests run what users are told to
//! run.

pub const GUIDE: &str = include_str!("../../docs/guide.md");
pub const SERVE: &str = include_str!("../../docs/serve.md");
pub const RECORDING: &str = include_str!("../../docs/recording.md");

/// Returns the first code block in `language` that follows `heading`.
#[track_caller]
pub fn block(page: &'static str, heading: &str, language: &str) -> &'static str {
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

//! The flags that leave frames out of stacks.

use crate::glob::Glob;
use crate::profile::trim::Trim;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Frames")]
pub struct TrimArgs {
    /// Leave out the functions that match, such as 'tokio::*'; may be repeated. Their own time goes to
    /// their callers
    #[arg(long, value_name = "GLOB", value_parser = Trim::pattern)]
    hide: Vec<(String, Glob)>,
    /// Show only the samples under this function, and begin their stacks at it
    #[arg(long, value_name = "FUNCTION", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    root: Option<String>,
    /// Show an interpreter's own frames between two interpreted ones [default, except in pictures
    /// and `stacks`]
    #[arg(long, overrides_with = "no_native")]
    native: bool,
    /// Leave those frames out
    #[arg(long)]
    no_native: bool,
}

impl TrimArgs {
    fn trim(&self, hides_runtime: bool) -> Trim {
        Trim { hidden: self.hide.clone(), root: self.root.clone(), hides_runtime }
    }

    /// For the views that show what perf would, and for other tools.
    pub fn for_text(&self) -> Trim {
        self.trim(self.no_native)
    }

    pub fn for_pictures(&self) -> Trim {
        self.trim(!self.native)
    }
}

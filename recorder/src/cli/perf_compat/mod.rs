//! Parses command lines as perf's users type them. It accepts values that are attached to their
//! flags, as in `-z3`, and gives advice for the flags and subcommands that only perf has.

mod table;

use std::ffi::OsString;

use clap::ArgMatches;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::{command, repeats};

pub enum UsageError {
    /// A flag or subcommand that only perf has. The text says what to do instead.
    PerfOnly(String),
    Other(clap::Error),
}

/// The flags of `record` whose value is optional, and which perf accepts with the value attached,
/// as in `-z3`. clap needs `-z=3`.
const FLAGS_WITH_ATTACHED_VALUE: [&str; 2] = ["-z", "-I"];

pub fn parse(mut words: Vec<OsString>) -> Result<ArgMatches, UsageError> {
    let mut error = match repeats::parse(&command(), &words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let subcommand = words.get(1).and_then(|word| word.to_str()).unwrap_or_default().to_owned();
    let subcommand = if subcommand == "flamegraph" { "record" } else { &subcommand };
    let unknown = match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::UnknownArgument, Some(ContextValue::String(flag))) => flag.clone(),
        (ErrorKind::InvalidSubcommand, _) => {
            return Err(table::advice_for_subcommand(subcommand)
                .map_or(UsageError::Other(error), UsageError::PerfOnly));
        }
        _ => return Err(UsageError::Other(error)),
    };
    // Rewrites `-z3` as `-z=3`. clap has rejected a letter of the value as an unknown flag, so the
    // word cannot be an argument of the command that is to be recorded.
    let with_equals_sign = |word: &OsString| {
        if subcommand != "record" {
            return None;
        }
        let (flag, value) = word
            .to_str()?
            .split_at_checked(2)
            .filter(|it| FLAGS_WITH_ATTACHED_VALUE.contains(&it.0))?;
        let letter = unknown.strip_prefix('-')?;
        (!value.starts_with('=') && value.contains(letter)).then(|| format!("{flag}={value}"))
    };
    if let Some((at, word)) =
        words.iter().enumerate().find_map(|(at, word)| Some((at, with_equals_sign(word)?)))
    {
        words[at] = word.into();
        return parse(words);
    }
    if let Some(advice) = table::advice_for_flag(subcommand, &unknown) {
        return Err(UsageError::PerfOnly(advice));
    }
    // clap would suggest putting the flag after `--`, where it would be run as the command.
    error.remove(ContextKind::Suggested);
    Err(UsageError::Other(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<ArgMatches, String> {
        let words = ["recorder"].into_iter().chain(line.split(' ')).map(Into::into).collect();
        parse(words).map_err(|usage_error| match usage_error {
            UsageError::PerfOnly(advice) => advice,
            UsageError::Other(error) => error.to_string(),
        })
    }

    #[test]
    fn a_value_may_be_attached_to_its_flag_but_the_commands_arguments_are_unchanged() {
        for line in ["record -z13 -g tar -z9", "record -g -z13 -- tar -z9", "record -z=13 tar -z9"]
        {
            let matches = parsed(line).unwrap();
            let flags = matches.subcommand().unwrap().1;
            assert_eq!(flags.get_one("compression_level"), Some(&13));
            assert_eq!(Vec::from_iter(flags.get_raw("command").unwrap()), ["tar", "-z9"]);
        }
        assert!(parsed("record -z99 true").unwrap_err().contains("99"));
    }

    #[test]
    fn an_unknown_flag_gets_no_suggestion_to_pass_it_after_two_dashes() {
        for line in ["record -Y true", "record --nonsense true"] {
            let error = parsed(line).unwrap_err();
            assert!(error.contains("unexpected argument") && !error.contains("-- -"), "{error}");
        }
    }

    #[test]
    fn the_table_lists_no_flag_that_recorder_accepts() {
        for (subcommand, flag) in table::flags() {
            let error = parsed(&format!("{subcommand} {flag}")).map(drop).unwrap_err();
            assert!(error.starts_with(&format!("`{subcommand} {flag}` is perf's")), "{error}");
        }
    }
}

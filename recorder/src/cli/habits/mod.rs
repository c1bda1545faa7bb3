//! Command lines as perf's users type them: values stuck to their flags, and what only perf has.

mod table;

use std::ffi::OsString;

use clap::ArgMatches;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::command;

pub enum Misuse {
    /// A flag or a subcommand of perf's, with what to do instead.
    OfPerf(String),
    Other(clap::Error),
}

/// The flags of `record` whose value may be left out, and which perf takes as in `-z3`.
const STICKY: [&str; 2] = ["-z", "-I"];

pub fn parse(mut words: Vec<OsString>) -> Result<ArgMatches, Misuse> {
    let mut error = match command().try_get_matches_from(&words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let verb = words.get(1).and_then(|word| word.to_str()).unwrap_or_default().to_owned();
    let verb = if verb == "flamegraph" { "record" } else { &verb };
    let unknown = match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::UnknownArgument, Some(ContextValue::String(flag))) => flag.clone(),
        (ErrorKind::InvalidSubcommand, _) => {
            return Err(
                table::instead_of_command(verb).map_or(Misuse::Other(error), Misuse::OfPerf)
            );
        }
        _ => return Err(Misuse::Other(error)),
    };
    // Its value was taken for further flags, so it cannot be a word of the command.
    let unstuck = |word: &OsString| {
        let (flag, value) =
            word.to_str()?.split_at_checked(2).filter(|it| STICKY.contains(&it.0))?;
        let letter = unknown.strip_prefix('-').filter(|_| verb == "record")?;
        (!value.starts_with('=') && value.contains(letter)).then(|| format!("{flag}={value}"))
    };
    if let Some((at, word)) =
        words.iter().enumerate().find_map(|(at, word)| Some((at, unstuck(word)?)))
    {
        words[at] = word.into();
        return parse(words);
    }
    if let Some(advice) = table::instead_of_flag(verb, &unknown) {
        return Err(Misuse::OfPerf(advice));
    }
    // clap would advise putting it after `--`, where it is taken for the command.
    error.remove(ContextKind::Suggested);
    Err(Misuse::Other(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<ArgMatches, String> {
        let words = ["recorder"].into_iter().chain(line.split(' ')).map(Into::into).collect();
        parse(words).map_err(|misuse| match misuse {
            Misuse::OfPerf(advice) => advice,
            Misuse::Other(error) => error.to_string(),
        })
    }

    #[test]
    fn a_value_may_stick_to_its_flag_but_the_commands_words_stay_as_they_are() {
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
    fn what_is_not_perfs_either_gets_no_advice_to_run_it() {
        for line in ["record -Y true", "record --nonsense true"] {
            let error = parsed(line).unwrap_err();
            assert!(error.contains("unexpected argument") && !error.contains("-- -"), "{error}");
        }
    }

    #[test]
    fn the_table_has_nothing_that_recorder_takes() {
        for (verb, flag) in table::flags() {
            let error = parsed(&format!("{verb} {flag}")).map(drop).unwrap_err();
            assert!(error.starts_with(&format!("`{verb} {flag}` is perf's")), "{error}");
        }
    }
}

//! Refuses a flag that takes one value but is given several, since all but one would be ignored.
//! Repeating a flag with the same value, or one that takes no value, is harmless and is allowed.

use std::ffi::{OsStr, OsString};

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

fn takes_one_value(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Set) && !flag.is_positional()
}

/// Parses a command line, and fails if a flag is repeated with another value.
pub fn parse(command: &Command, words: &[OsString]) -> Result<ArgMatches, clap::Error> {
    let keep_all_values =
        |flag: Arg| if takes_one_value(&flag) { flag.action(ArgAction::Append) } else { flag };
    let lenient = command.clone().mut_subcommands(|it| it.mut_args(keep_all_values));
    let matches = lenient.try_get_matches_from(words)?;
    let Some((name, given)) = matches.subcommand() else { return Ok(matches) };
    let flags = command.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
    for flag in flags.filter(|flag| takes_one_value(flag)) {
        let occurrences = given.get_raw_occurrences(flag.get_id().as_str()).into_iter().flatten();
        let mut values = occurrences.map(|mut values| values.next().unwrap_or_default());
        if let Some(first) = values.next()
            && let Some(other) = values.find(|&other| other != first)
        {
            return Err(refusal(flag, [first, other]));
        }
    }
    Ok(matches)
}

fn refusal(flag: &Arg, values: [&OsStr; 2]) -> clap::Error {
    let short = flag.get_short().map(|letter| format!("-{letter}"));
    let names = short.into_iter().chain(flag.get_long().map(|word| format!("--{word}")));
    let name = Vec::from_iter(names).join(" or ");
    let [first, other] = values.map(OsStr::to_string_lossy);
    let text = format!("{name} is given as `{first}` and as `{other}`; give it once\n");
    clap::Error::raw(ErrorKind::ArgumentConflict, text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::command;

    fn parsed(line: &str) -> Result<ArgMatches, String> {
        let words = Vec::from_iter(["recorder"].into_iter().chain(line.split(' ')).map(Into::into));
        parse(&command(), &words).map_err(|error| error.to_string())
    }

    #[test]
    fn a_flag_may_be_repeated_unless_a_value_would_be_ignored() {
        for line in ["record -g -g -F 99 -F 99 true", "record -e a -e b -p 1 -p 2"] {
            assert!(parsed(line).is_ok(), "{line}");
        }
        let error = parsed("record -F 99 --freq 999 true").unwrap_err();
        assert!(error.contains("-F or --freq is given as `99` and as `999`"), "{error}");
        for line in [
            "record -C 0 -C 1",
            "record -o a -o b true",
            "record --aggregate --aggregate=2s true",
            "report --time 1,2 --time 3,4",
            "report --call 1 --call 2",
            "export --event a --event b",
            "serve --token-file a --token-file b",
        ] {
            assert!(parsed(line).unwrap_err().contains("give it once"), "{line}");
        }
    }
}

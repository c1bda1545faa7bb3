//! The binaries that have been searched for the variables of labels, and what was found in them.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use foldhash::HashMap;
use log::warn;
use recorder_common::labels::{Location, MAX_LABELS, Origin, key, recipe_number};

use crate::bpf::labels::LabelMaps;
use crate::label::{self, Expression, Label};
use crate::near_misses::NearMisses;
use crate::source::files::{FileVersion, MappedFile};
use crate::symbols::variables::Variables;
use crate::text::printable;

/// At this many binaries, all are forgotten.
const MAX_BINARIES: usize = 1 << 14;
/// How many binaries are kept to suggest names from, if a variable is never found.
const MAX_SUGGESTION_FILES: usize = 16;

/// What a binary has of the labels.
#[derive(Default)]
pub struct Binary {
    /// For each label, its recipe's number. `None` if the binary lacks its variable.
    pub recipes: [Option<u16>; MAX_LABELS],
    /// For each label whose variable it has, why it cannot give the label.
    refusals: [Option<String>; MAX_LABELS],
    /// See [`crate::symbols::image::Image::code_segments`]. Empty if it has no variable.
    pub code: Vec<(u64, Range<u64>)>,
}

/// How the search for one label's variable has gone.
#[derive(Default)]
struct Outcome {
    is_found: bool,
    /// Why some process that has the variable cannot give the label.
    refusal: Option<String>,
}

pub struct Binaries {
    maps: Arc<LabelMaps>,
    searched: HashMap<FileVersion, Arc<Binary>>,
    outcomes: [Outcome; MAX_LABELS],
    suggestion_files: Vec<MappedFile>,
}

impl Binary {
    /// The location for every process that has this binary as its program. `None` if that would say
    /// nothing.
    pub fn location_of_program(&self, file: &MappedFile) -> Option<Location> {
        let start = self.code.iter().map(|(address, _)| *address).min()?;
        let ends = self.code.iter().map(|(address, it)| address.wrapping_add(it.end - it.start));
        let stat = file.file.metadata().ok()?;
        let changed_at =
            (stat.ctime() as u64).wrapping_mul(1_000_000_000) + stat.ctime_nsec() as u64;
        Some(Location {
            key: key::of_program(stat.len(), changed_at, ends.max()?.wrapping_sub(start)),
            is_ambiguous: 0,
            bases: [start.wrapping_neg(); MAX_LABELS],
            recipes: self.recipes.map(|it| it.unwrap_or(recipe_number::UNLOCATED)),
        })
    }
}

impl Binaries {
    pub fn new(maps: Arc<LabelMaps>) -> Self {
        Self {
            maps,
            searched: HashMap::default(),
            outcomes: Default::default(),
            suggestion_files: Vec::new(),
        }
    }

    /// Searches a binary, unless that has been done.
    pub fn search(&mut self, file: &MappedFile) -> Arc<Binary> {
        if let Some(known) = self.searched.get(&file.version) {
            return Arc::clone(known);
        } else if self.searched.len() == MAX_BINARIES {
            self.searched.clear();
        }
        if self.suggestion_files.len() < MAX_SUGGESTION_FILES {
            self.suggestion_files.extend(file.try_clone());
        }
        let needs_search = self.maps.plan.labels.iter().any(Label::needs_location);
        let variables = needs_search.then(|| file.search()).flatten().map(|it| it.variables());
        let binary = Arc::new(variables.map(|it| self.compile(file, &it)).unwrap_or_default());
        self.searched.insert(file.version, Arc::clone(&binary));
        binary
    }

    fn compile(&self, file: &MappedFile, variables: &Variables) -> Binary {
        let mut binary = Binary::default();
        for (index, label) in self.maps.plan.labels.iter().enumerate() {
            let recipe = match (label.origin, &label.form) {
                (Origin::Variable, Some(form)) => label::compile(form, variables),
                (Origin::Goroutine, _) => label::go::recipe(variables),
                _ => Ok(None),
            };
            let Some(recipe) = recipe.transpose() else { continue };
            let number = recipe.and_then(|recipe| self.maps.locations.add_recipe(recipe));
            binary.recipes[index] = Some(number.unwrap_or_else(|why| {
                binary.refusals[index] =
                    Some(format!("{label} in {}: {why}", printable(file.name())));
                recipe_number::UNKNOWN
            }));
        }
        if binary.recipes.iter().any(Option::is_some) {
            binary.code.extend(variables.binary.code_segments());
        }
        binary
    }

    /// Which of a process's binaries gives each label: the first that has its variable.
    pub fn choose(&mut self, binaries: &[Arc<Binary>]) -> [Option<usize>; MAX_LABELS] {
        std::array::from_fn(|label| {
            let chosen = binaries.iter().position(|binary| binary.recipes[label].is_some())?;
            match &binaries[chosen].refusals[label] {
                None => self.outcomes[label].is_found = true,
                refusal => self.outcomes[label].refusal.clone_from(refusal),
            }
            Some(chosen)
        })
    }

    fn not_found(&self, label: &Label) -> Error {
        let Some(Expression::Variable(name)) = label.form.iter().flat_map(|it| it.roots()).next()
        else {
            return anyhow!("the target has run no Go program; drop {label}");
        };
        let mut near = NearMisses::new(name);
        for binary in self.suggestion_files.iter().filter_map(MappedFile::search) {
            binary.variables().offer_names(&mut near);
        }
        let hint = match &near.quoted()[..] {
            [] => "it may be a local one, or its binary may lack its symbols".into(),
            near => format!("did you mean {}?", near.join(" or ")),
        };
        anyhow!("the target has mapped no binary with the variable `{name}` of {label}; {hint}")
    }

    fn located_labels(&self) -> impl Iterator<Item = (&Label, &Outcome)> {
        self.maps.plan.labels.iter().zip(&self.outcomes).filter(|(label, _)| label.needs_location())
    }

    /// Fails if a label can be read in no binary that has its variable.
    pub fn check_refusals(&self) -> Result<()> {
        let mut unread = self.located_labels().filter(|(_, outcome)| !outcome.is_found);
        unread.find_map(|(_, it)| it.refusal.as_ref()).map_or(Ok(()), |refusal| bail!("{refusal}"))
    }

    /// An error for each label whose variable no binary has had.
    pub fn missing(&self) -> impl Iterator<Item = Error> {
        self.located_labels().filter(|(_, it)| !it.is_found).map(|(label, _)| self.not_found(label))
    }

    /// Fails if a label was never found. Warns if it was, but some binary could not give it.
    pub fn check_all_found(&self) -> Result<()> {
        self.check_refusals()?;
        self.outcomes.iter().flat_map(|it| &it.refusal).for_each(|refusal| warn!("{refusal}"));
        self.missing().next().map_or(Ok(()), Err)
    }
}

//! Publishes how the labels that start from arguments are read at each probe's site.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use recorder_common::labels::{MAX_LABELS, Origin, key, recipe_number};

use crate::bpf::labels::LabelMaps;
use crate::label::arguments::Arguments;
use crate::plan::events::Tracefs;
use crate::symbols::sites::{Role, Site, SiteFinder};

/// What compilers call a copy of a function that has other arguments.
const CHANGED_COPIES: [&str; 3] = [".isra.", ".constprop.", ".part."];

pub struct SiteLabels {
    maps: Arc<LabelMaps>,
    has_cookies: bool,
}

impl SiteLabels {
    /// `None` unless some label starts from an argument.
    pub fn new(maps: Option<&Arc<LabelMaps>>, has_cookies: bool) -> Option<Self> {
        let maps = Arc::clone(maps.filter(|maps| maps.plan.has(Origin::Argument))?);
        Some(Self { maps, has_cookies })
    }

    fn recipes(&self, arguments: &Arguments) -> Result<[u16; MAX_LABELS]> {
        let mut recipes = [recipe_number::UNKNOWN; MAX_LABELS];
        for (number, label) in recipes.iter_mut().zip(&self.maps.plan.labels) {
            if let (Origin::Argument, Some(form)) = (label.origin, &label.form) {
                let added =
                    arguments.compile(form).and_then(|it| self.maps.locations.add_recipe(it));
                *number = added.map_err(|why| anyhow!("{label}: {why}"))?;
            }
        }
        Ok(recipes)
    }

    /// For the tracepoint `name`, with which the spans of a subject begin.
    pub fn publish_tracepoint(&self, name: &str, subject: u32) -> Result<()> {
        let (system, event) = name.split_once(':').context("a tracepoint has a system")?;
        for tracepoint in Tracefs::open()?.matching(system, event)? {
            let recipes = self.recipes(&Arguments::Tracepoint(&tracepoint))?;
            self.maps.locations.put_site(key::of_tracepoint(subject.into()), recipes);
        }
        Ok(())
    }

    /// For those of a binary's sites that have arguments. Their cookies get tags.
    pub fn publish(
        &self,
        binary: &SiteFinder,
        sites: &mut [Site],
        are_markers: bool,
    ) -> Result<()> {
        use Role::*;
        let variables = &binary.variables();
        let markers = if are_markers { binary.markers() } else { Vec::new() };
        let address_of = |offset| variables.binary.address_of(offset).unwrap_or(0);
        for site in sites
            .iter_mut()
            .filter(|it| matches!(it.role, Start | Entry | EntryOrLoop | WholeCall | Sample))
        {
            let arguments = if let Some(marker) = markers.iter().find(|it| it.offset == site.offset)
            {
                Some(Arguments::Marker {
                    variables,
                    address: address_of(site.offset),
                    list: &marker.arguments,
                })
            } else {
                let is_changed = |name: &[u8]| {
                    CHANGED_COPIES
                        .iter()
                        .any(|it| memchr::memmem::find(name, it.as_bytes()).is_some())
                };
                let function =
                    binary.function_at(site.offset).filter(|(name, _)| !is_changed(name));
                function
                    .map(|(_, start)| Arguments::Function { variables, address: address_of(start) })
            };
            let recipes = arguments.map(|it| self.recipes(&it)).transpose()?;
            let recipes = recipes.unwrap_or([recipe_number::UNKNOWN; MAX_LABELS]);
            if self.has_cookies {
                site.cookie = site.cookie.with_tag(self.maps.locations.put_tagged_site(recipes));
            } else {
                self.maps.locations.put_site(key::of_site(site.offset % 4096), recipes);
            }
        }
        Ok(())
    }
}

//! The binaries that have been searched for sites, and what was found in them.

use std::cell::LazyCell;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use log::{debug, warn};

use super::request::Request;
use crate::format::heap::HeapFigure;
use crate::host::sys;
use crate::interpreter;
use crate::source::allocations::AllocatorSearch;
use crate::source::files::{FileVersion, MappedFile};
use crate::source::labels::sites::SiteLabels;
use crate::symbols::image::Image;
use crate::symbols::jit::Runtime;
use crate::symbols::sites::{CallCode, HeapRole, Role, Site, SiteFinder, SiteRules};
use crate::text::printable;

/// How many binaries without sites are remembered. At this limit, all of them are forgotten.
const MAX_WITHOUT_SITES: usize = 1 << 14;
/// How many binaries are kept to suggest names from, if a function is never found.
const MAX_SUGGESTION_FILES: usize = 16;

/// A site, with the indexes of its request and of that request's set of probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestedSite {
    pub site: Site,
    pub request: usize,
    pub set: usize,
    /// See [`SiteFinder::aliased_semaphore`].
    pub aliased_semaphore: Option<u64>,
}

/// A binary that has something to probe.
pub struct Binary {
    pub file: MappedFile,
    pub sites: Vec<RequestedSite>,
    /// For each set of probes that follows calls in it, the code of those calls.
    pub calls: Vec<(usize, Arc<CallCode>)>,
    /// Whether it has a requested function that cannot be probed.
    pub is_refused: bool,
    pub is_library: bool,
    /// A probe belongs to an offset in a file, and would corrupt new code at that offset. A lease
    /// makes whoever wants to overwrite the file wait until the probes are gone.
    has_lease: bool,
}

impl Binary {
    /// False if the binary has only the site where exceptions are caught, which is useful only
    /// together with other probes.
    pub fn is_requested(&self) -> bool {
        self.is_refused || self.sites.iter().any(|it| it.site.role != Role::Catch)
    }

    pub fn has_sampler(&self) -> bool {
        self.sites.iter().any(|it| it.site.role == Role::Heap(HeapRole::SampledAlloc))
    }

    pub fn has_aliased_semaphore(&self) -> bool {
        self.sites.iter().any(|site| site.aliased_semaphore.is_some())
    }

    fn is_changing(&self) -> bool {
        self.has_lease && sys::is_lease_wanted(self.file.file.as_fd())
            || self.file.was_overwritten()
    }
}

impl Drop for Binary {
    fn drop(&mut self) {
        if self.has_lease {
            sys::give_up_lease(self.file.file.as_fd());
        }
    }
}

pub struct Binaries {
    pub requests: Vec<Request>,
    rules: SiteRules,
    labels: Option<SiteLabels>,
    with_sites: HashMap<FileVersion, Binary>,
    without_sites: HashSet<FileVersion>,
    /// The first binaries that were searched. See [`MAX_SUGGESTION_FILES`].
    suggestion_files: Vec<MappedFile>,
    /// The name of a language whose runtime was among the binaries.
    runtime: Option<&'static str>,
    /// How many requests a binary has refused since this was last taken.
    pub refusals: u64,
}

fn runtime_in(file: &MappedFile) -> Option<&'static str> {
    let interpreter =
        || Some(interpreter::recognize(&Arc::new(Image::new(&file.file)?))?.runtime.name());
    Runtime::of_binary(&file.path).map(Runtime::name).or_else(interpreter)
}

impl Binaries {
    pub fn new(requests: Vec<Request>, rules: SiteRules, labels: Option<SiteLabels>) -> Self {
        Self {
            requests,
            rules: SiteRules { keeps_arguments: labels.is_some(), ..rules },
            labels,
            with_sites: HashMap::default(),
            without_sites: HashSet::default(),
            suggestion_files: Vec::new(),
            runtime: None,
            refusals: 0,
        }
    }

    pub fn get(&self, version: FileVersion) -> Option<&Binary> {
        self.with_sites.get(&version)
    }

    /// How many of these binaries have a sampler.
    pub fn samplers_among(&self, versions: impl Iterator<Item = FileVersion>) -> usize {
        let found = versions.filter(|&it| self.get(it).is_some_and(Binary::has_sampler));
        HashSet::from_iter(found).len()
    }

    /// Notes a figure about the heap, if allocations are recorded.
    pub fn note_about_heap(&self, figure: HeapFigure) {
        self.allocator_search().inspect(|search| search.findings.note(figure));
    }

    pub fn allocator_search(&self) -> Option<&AllocatorSearch> {
        self.requests.iter().find_map(|request| request.allocations.as_ref())
    }

    pub fn count(&self) -> usize {
        self.with_sites.len()
    }

    /// Finds a binary's sites, unless it has been searched already.
    pub fn search(&mut self, file: MappedFile) {
        let version = file.version;
        if self.with_sites.contains_key(&version) || self.without_sites.contains(&version) {
            return;
        }
        if self.suggestion_files.len() < MAX_SUGGESTION_FILES {
            self.suggestion_files.extend(file.try_clone());
        }
        if self.runtime.is_none() && self.requests.iter().any(|request| !request.is_found) {
            self.runtime = runtime_in(&file);
        }
        let binary = self.find_sites(file);
        if binary.is_refused || !binary.sites.is_empty() {
            debug!("probes in {}: {:x?}", printable(&binary.file.path), binary.sites);
            self.with_sites.insert(version, binary);
            return;
        }
        if self.without_sites.len() == MAX_WITHOUT_SITES {
            self.without_sites.clear();
        }
        self.without_sites.insert(version);
    }

    fn find_sites(&mut self, file: MappedFile) -> Binary {
        let (mut sites, mut calls, mut is_refused) = (Vec::new(), Vec::new(), false);
        let finder = LazyCell::new(|| Some(file.search()?.with_rules(self.rules)));
        for (index, request) in self.requests.iter_mut().enumerate() {
            let Some(finder) = request.may_be_in(&file).then(|| finder.as_ref()).flatten() else {
                continue;
            };
            match request.sites_in(&file, finder, self.labels.as_ref()) {
                Ok((found, code)) => {
                    request.is_found |= found.iter().any(|site| site.role != Role::Catch);
                    calls.extend(code.map(|code| (request.set, Arc::new(code))));
                    sites.extend(found.into_iter().map(|site| RequestedSite {
                        site,
                        request: index,
                        set: request.set,
                        aliased_semaphore: finder.aliased_semaphore(site),
                    }));
                }
                Err(why) => {
                    request.refuse(&file, &why);
                    self.refusals += 1;
                    is_refused = true;
                }
            }
        }
        sites.sort_unstable();
        sites.dedup();
        if !sites.is_empty()
            && let Some(finder) = &*finder
        {
            calls.extend(code_of_spans(finder, &sites));
        }
        let is_library =
            !sites.is_empty() && finder.as_ref().is_some_and(|it| !it.image().is_program());
        drop(finder);
        let has_lease = !sites.is_empty() && sys::take_lease(file.file.as_fd());
        Binary { file, sites, calls, is_refused, is_library, has_lease }
    }

    /// Forgets the binaries that have been overwritten, or are about to be. Their probes must be
    /// closed before the result is dropped.
    pub fn take_changing(&mut self) -> Vec<Binary> {
        self.with_sites.extract_if(|_, binary| binary.is_changing()).map(|(_, it)| it).collect()
    }

    pub fn retain(&mut self, is_in_use: impl Fn(FileVersion) -> bool) {
        self.with_sites.retain(|&version, _| is_in_use(version));
    }

    /// Notes that a binary with sites has not taken a request's probes.
    pub fn refuse(&mut self, request: usize, version: FileVersion, why: &anyhow::Error) {
        if let Some(binary) = self.with_sites.get(&version) {
            self.requests[request].refuse(&binary.file, why);
            self.refusals += 1;
        }
    }

    pub fn not_found(&self, request: &Request) -> anyhow::Error {
        request.not_found(&self.suggestion_files, self.runtime)
    }

    /// Fails if a request names a file that lacks its function.
    pub fn search_named_files(&mut self) -> Result<()> {
        for index in 0..self.requests.len() {
            let path = self.requests[index].named_file.as_deref();
            let Some(file) = path.and_then(MappedFile::at) else { continue };
            self.search(file);
            let request = &self.requests[index];
            if !request.is_found && request.refusal.is_none() {
                return Err(self.not_found(request));
            }
        }
        Ok(())
    }

    /// Fails if a request was never found in any binary. Warns if it was found, but a binary
    /// refused its probes.
    pub fn check_all_found(&self) -> Result<()> {
        for request in &self.requests {
            match &request.refusal {
                Some(refusal) if !request.is_found => bail!("{refusal}"),
                Some(refusal) => warn!("{refusal}"),
                None if !request.is_found => return Err(self.not_found(request)),
                None => {}
            }
        }
        Ok(())
    }
}

/// For each set that has the start or the end of a span among `sites`, the code of that span.
fn code_of_spans(finder: &SiteFinder, sites: &[RequestedSite]) -> Vec<(usize, Arc<CallCode>)> {
    let mut by_set = HashMap::<usize, Vec<Site>>::default();
    for bound in sites.iter().filter(|it| matches!(it.site.role, Role::Start | Role::End)) {
        by_set.entry(bound.set).or_default().push(bound.site);
    }
    by_set.into_iter().map(|(set, bounds)| (set, Arc::new(finder.span_code(&bounds)))).collect()
}

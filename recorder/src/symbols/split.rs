//! Split DWARF: the parts of a binary's debug information that stay in a `.dwo` file for each
//! compilation unit, or in one `.dwp` package beside the binary.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::gimli::{self, DwarfPackageSections, DwoId, EndianSlice, Reader, SectionId};

use super::budget::Budget;
use super::dwarf::{DebugFile, Slice};
use super::image::Image;
use super::locate::{open_image, under};
use super::section::Section;

/// How a skeleton unit in the binary refers to its split unit.
pub struct DwoReference<'a> {
    pub id: DwoId,
    pub directory: Option<Slice<'a>>,
    pub name: Option<Slice<'a>>,
}

/// Finds the `.dwo` files and the `.dwp` package of one binary.
#[derive(Default)]
pub struct SplitFiles {
    /// The root directories to search.
    roots: Vec<PathBuf>,
    /// The binary's path within each of `roots`.
    binary: PathBuf,
    budget: Budget,
    package: OnceCell<Option<DwarfPackageSections<Section>>>,
}

impl SplitFiles {
    pub fn new(roots: Vec<PathBuf>, binary: PathBuf, budget: Budget) -> Self {
        Self { roots, binary, budget, package: OnceCell::new() }
    }

    fn open(&self, path: &Path) -> Option<Arc<Image>> {
        open_image(path).map(Arc::new).inspect(|image| image.charge_to(&self.budget))
    }

    fn candidate_paths(&self, paths: [PathBuf; 2]) -> impl Iterator<Item = PathBuf> {
        paths.into_iter().flat_map(|path| self.roots.iter().map(move |root| under(root, &path)))
    }

    fn open_package(&self) -> Option<DwarfPackageSections<Section>> {
        let beside = self.binary.with_added_extension("dwp");
        let mut candidate_paths =
            self.candidate_paths([beside.clone(), under(Path::new("/usr/lib/debug"), &beside)]);
        let image = candidate_paths.find_map(|path| self.open(&path))?;
        let load = |id: SectionId| {
            let section = id.dwo_name().and_then(|name| Section::read(&image, name));
            Ok::<_, gimli::Error>(section.unwrap_or_default())
        };
        DwarfPackageSections::load(load).ok()
    }

    /// Loads the split unit that `parent` refers to, from the package or else from a `.dwo` file.
    /// `keep` must store that file for as long as the result is used.
    pub fn load<'a>(
        &'a self,
        reference: &DwoReference,
        parent: &gimli::Dwarf<Slice<'a>>,
        keep: impl FnOnce(DebugFile) -> &'a DebugFile,
    ) -> Option<gimli::Dwarf<Slice<'a>>> {
        let endian = gimli::Section::reader(&parent.debug_info).endian();
        let packaged = self.package.get_or_init(|| self.open_package()).as_ref().and_then(|it| {
            let slice = |section: &'a Section| EndianSlice::new(section, endian);
            it.borrow(slice, EndianSlice::new(&[], endian))
                .ok()?
                .find_cu(reference.id, parent)
                .ok()?
        });
        packaged.or_else(|| {
            let mut dwarf = keep(self.open_dwo(reference)?).dwarf();
            dwarf.make_dwo(parent);
            Some(dwarf)
        })
    }

    /// Looks for a `.dwo` file where it was compiled, and then beside the binary.
    fn open_dwo(&self, reference: &DwoReference) -> Option<DebugFile> {
        let path = |text: Option<Slice>| {
            PathBuf::from(OsStr::from_bytes(text.map_or(&[], |it| it.slice())))
        };
        let name = path(reference.name);
        let paths =
            [path(reference.directory).join(&name), self.binary.with_file_name(name.file_name()?)];
        let is_wanted = |file: &DebugFile| {
            let dwarf = file.dwarf();
            let mut headers = dwarf.units();
            let units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok());
            units.into_iter().any(|unit| unit.dwo_id == Some(reference.id))
        };
        self.candidate_paths(paths)
            .filter_map(|path| DebugFile::dwo(&self.open(&path)?))
            .find(is_wanted)
    }
}

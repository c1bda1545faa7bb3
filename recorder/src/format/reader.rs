//! Opens a recording in any of its shapes: a file, a pipe or a `--threads` folder.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};

use super::OpenError;
use super::decode::{Summary, Visitor};
use super::foresight::{Data, Foresight};
use super::framer::Framer;
use super::header::{Header, PIPE_HEADER_BYTES, Signature};
use super::stream::{Progress, Source, Stream};

pub struct Reader {
    stream: Stream,
    big_endian: bool,
    file: Rc<File>,
    start: u64,
    /// Where the records end. `None` if only the end of the input tells.
    end: Option<u64>,
    /// The length of the input, if it is a regular file.
    len: Option<u64>,
    /// What the header shows to be wrong.
    damage: Option<String>,
    /// The other files of a folder.
    parts: Vec<PathBuf>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let is_folder = path.is_dir();
        let main = if is_folder { path.join("data") } else { path.to_owned() };
        if is_folder && !main.exists() {
            return Err(OpenError::NotARecording);
        }
        let mut reader = Self::new(File::open(&main)?)?;
        if reader.stream.header.features.is_directory {
            reader.parts = parts_beside(&main)?;
        }
        Ok(reader)
    }

    pub fn new(mut file: File) -> Result<Self, OpenError> {
        let mut first = Vec::new();
        (&mut file).take(PIPE_HEADER_BYTES as u64).read_to_end(&mut first)?;
        if first.is_empty() {
            return Err(OpenError::Empty);
        }
        let signature = Signature::parse(&first)?;
        let len = Some(file.metadata()?).filter(fs::Metadata::is_file).map(|file| file.len());
        let (mut header, mut end, mut damage) = (Header::default(), None, None);
        let mut start = PIPE_HEADER_BYTES as u64;
        if !signature.is_pipe() {
            let len = len.ok_or(OpenError::NeedsSeeking)?;
            let data;
            (header, data) = Header::read(&file, signature)?;
            start = data.range.start.min(len);
            file.seek(SeekFrom::Start(start))?;
            if data.range.is_empty() {
                damage = Some("the recording was not finished: its header gives no size".into());
            } else if data.range.end > len {
                damage =
                    Some(format!("the file is cut short at {len} of {} bytes", data.range.end));
            } else {
                end = Some(data.range.end);
                damage = data.features_missing.then(|| {
                    "the file is cut short after its records, so names and build ids may be missing"
                        .into()
                });
            }
        }
        let big_endian = signature.big_endian;
        let stream = Stream::new(header, big_endian);
        Ok(Self { stream, big_endian, file: Rc::new(file), start, end, len, damage, parts: vec![] })
    }

    /// That of a pipe is empty until it is read.
    pub fn header(&self) -> &Header {
        &self.stream.header
    }

    /// The size of the input, if it is known.
    pub fn total_bytes(&self) -> Option<u64> {
        let parts = self.parts.iter().filter_map(|part| part.metadata().ok());
        Some(self.len? + parts.map(|part| part.len()).sum::<u64>())
    }

    /// Delivers every readable record. `progress` is told how many more bytes were read.
    pub fn read(
        mut self,
        to: &mut impl Visitor,
        mut progress: impl FnMut(u64),
    ) -> Result<(Header, Summary)> {
        let file = Rc::clone(&self.file);
        let data = self.len.filter(|_| !self.big_endian).map(|len| Data {
            file: Rc::clone(&file),
            range: self.start..self.end.unwrap_or(len),
            header: self.stream.header.clone(),
        });
        let to = &mut Foresight::new(to, data);
        let mut damage = self.read_part(&file, self.start, self.end, to, &mut progress)?;
        for path in std::mem::take(&mut self.parts) {
            let part =
                File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
            damage = damage.or(self.read_part(&Rc::new(part), 0, None, to, &mut progress)?);
        }
        let (header, mut summary) = self.stream.finish(to)?;
        summary.damage = self.damage.or(damage);
        Ok((header, summary))
    }

    /// Returns what ended the part early.
    fn read_part(
        &mut self,
        file: &Rc<File>,
        start: u64,
        end: Option<u64>,
        to: &mut impl Visitor,
        progress: &mut impl FnMut(u64),
    ) -> Result<Option<String>> {
        let seekable = self.len.map(|_| Rc::clone(file));
        let mut source = Source::new(Framer::new(start, self.big_endian), seekable);
        let mut input = file.as_ref().take(end.map_or(u64::MAX, |end| end - start));
        let why = loop {
            let before = source.framer.position();
            match self.stream.advance(&mut source, &mut input, to)? {
                Progress::More => progress(source.framer.position() - before),
                // An unfinished file of ours ends inside the record that holds its feature table.
                Progress::Dry if end.is_some() && self.is_unfinished() => return Ok(None),
                Progress::Dry if !source.ends_inside_a_record() => return Ok(None),
                Progress::Dry => break "the last record is cut short".to_owned(),
                Progress::Damaged(why) => break why,
            }
        };
        Ok(Some(format!("the recording is damaged near byte {}: {why}", source.framer.position())))
    }

    fn is_unfinished(&self) -> bool {
        let ledger = &self.stream.summary().ledger;
        ledger.version.is_some() && !ledger.finished
    }
}

/// The files `data.0`, `data.1`, ... in the folder of `main`.
fn parts_beside(main: &Path) -> std::io::Result<Vec<PathBuf>> {
    let folder = main.parent().filter(|folder| folder.is_dir()).unwrap_or(Path::new("."));
    let mut parts = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        let number = name.and_then(|name| name.strip_prefix("data.")?.parse::<u32>().ok());
        parts.extend(number.filter(|_| path.is_file()).map(|number| (number, path)));
    }
    parts.sort();
    Ok(parts.into_iter().map(|(_, path)| path).collect())
}

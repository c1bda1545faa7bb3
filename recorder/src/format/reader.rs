//! Opens and reads a recording: a file, a pipe, or a directory from `perf record --threads`.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};

use super::OpenError;
use super::decode::{Summary, Visitor};
use super::framer::Framer;
use super::header::{Header, PIPE_HEADER_BYTES, Signature};
use super::late_names::{LookAhead, RereadableData};
use super::stream::{Progress, RecordSource, Stream};

pub struct Reader {
    stream: Stream,
    big_endian: bool,
    file: Rc<File>,
    start: u64,
    /// Where the records end. `None` if they go on to the end of the input.
    end: Option<u64>,
    /// The length of the input, if it is a regular file.
    len: Option<u64>,
    /// A description of any damage that was found while reading the header.
    damage: Option<String>,
    /// For a directory, the files of records besides the main file.
    thread_files: Vec<PathBuf>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let is_directory = path.is_dir();
        let main = if is_directory { path.join("data") } else { path.to_owned() };
        if is_directory && !main.exists() {
            return Err(OpenError::NotARecording);
        }
        let mut reader = Self::new(File::open(&main)?)?;
        if reader.stream.header.features.is_directory {
            reader.thread_files = thread_files_beside(&main)?;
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
        let mut header = Header::default();
        let mut end = None;
        let mut damage = None;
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
        Ok(Self {
            stream,
            big_endian,
            file: Rc::new(file),
            start,
            end,
            len,
            damage,
            thread_files: vec![],
        })
    }

    /// The header. For a pipe, it is empty until the records are read.
    pub fn header(&self) -> &Header {
        &self.stream.header
    }

    /// The size of the input, if it is known.
    pub fn total_bytes(&self) -> Option<u64> {
        let thread_files = self.thread_files.iter().filter_map(|path| path.metadata().ok());
        Some(self.len? + thread_files.map(|metadata| metadata.len()).sum::<u64>())
    }

    /// Delivers every readable record. `progress` is called with the number of bytes newly read.
    pub fn read(
        mut self,
        to: &mut impl Visitor,
        mut progress: impl FnMut(u64),
    ) -> Result<(Header, Summary)> {
        let file = Rc::clone(&self.file);
        let data = match self.len {
            Some(len) if !self.big_endian => Some(RereadableData {
                file: Rc::clone(&file),
                range: self.start..self.end.unwrap_or(len),
                header: self.stream.header.clone(),
            }),
            _ => None,
        };
        let to = &mut LookAhead::new(to, data);
        let mut damage = self.read_file(&file, self.start, self.end, to, &mut progress)?;
        for path in std::mem::take(&mut self.thread_files) {
            let thread_file =
                File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
            damage =
                damage.or(self.read_file(&Rc::new(thread_file), 0, None, to, &mut progress)?);
        }
        let (header, mut summary) = self.stream.finish(to)?;
        summary.damage = self.damage.or(damage);
        Ok((header, summary))
    }

    /// Delivers the records of one file. Returns a description of the damage that ended it early,
    /// if any.
    fn read_file(
        &mut self,
        file: &Rc<File>,
        start: u64,
        end: Option<u64>,
        to: &mut impl Visitor,
        progress: &mut impl FnMut(u64),
    ) -> Result<Option<String>> {
        let seekable = self.len.map(|_| Rc::clone(file));
        let mut source = RecordSource::new(Framer::new(start, self.big_endian), seekable);
        let mut input = file.as_ref().take(end.map_or(u64::MAX, |end| end - start));
        let why = loop {
            let before = source.framer.position();
            match self.stream.advance(&mut source, &mut input, to)? {
                Progress::More => progress(source.framer.position() - before),
                // If recorder did not finish a file, its data may end inside the record that holds
                // the feature table.
                Progress::OutOfInput if end.is_some() && self.is_unfinished() => return Ok(None),
                Progress::OutOfInput if !source.ends_inside_a_record() => return Ok(None),
                Progress::OutOfInput => break "the last record is cut short".to_owned(),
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

/// The files `data.0`, `data.1`, ... in the same directory as `main`.
fn thread_files_beside(main: &Path) -> std::io::Result<Vec<PathBuf>> {
    let directory = main.parent().filter(|directory| directory.is_dir()).unwrap_or(Path::new("."));
    let mut thread_files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        let number = name.and_then(|name| name.strip_prefix("data.")?.parse::<u32>().ok());
        if let Some(number) = number
            && path.is_file()
        {
            thread_files.push((number, path));
        }
    }
    thread_files.sort();
    Ok(thread_files.into_iter().map(|(_, path)| path).collect())
}

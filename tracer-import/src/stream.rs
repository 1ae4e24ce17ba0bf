//! A file's content, which another thread reads ahead and decompresses.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;
use tempfile::NamedTempFile;

const CHUNK_BYTES: usize = 512 << 10;
const CHUNKS_AHEAD: usize = 4;
/// Each chunk has this much room in front, for the unfinished event of the one before it.
const MARGIN: usize = 16 << 10;
/// What `zstd --long` needs at the most, without options on the reading side.
const ZSTD_WINDOW_LOG: u32 = 28;

pub struct Stream<'a> {
    pub path: &'a Path,
    full: Receiver<io::Result<Vec<u8>>>,
    spent: Sender<Vec<u8>>,
    buffer: Vec<u8>,
    start: usize,
    position: u64,
    is_cut_short: bool,
    is_plain_file: bool,
    file_bytes: u64,
    file_bytes_read: Arc<AtomicU64>,
    /// Takes the share of the file that has been read.
    pub progress: &'a dyn Fn(f64),
}

impl<'a> Stream<'a> {
    pub fn open(path: &'a Path, progress: &'a dyn Fn(f64)) -> Result<Self> {
        let unreadable = || "cannot read it (check the path and its permissions)";
        let file = File::open(path).with_context(unreadable)?;
        let metadata = file.metadata().with_context(unreadable)?;
        let file_bytes_read = Arc::default();
        let counted = Counted(file, Arc::clone(&file_bytes_read));
        let (content, is_compressed) = decompress(counted).with_context(unreadable)?;
        let (sender, full) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (spent, reusable) = mpsc::channel();
        thread::Builder::new().spawn(move || read_ahead(content, &sender, &reusable))?;
        let mut stream = Self {
            path,
            full,
            spent,
            buffer: Vec::new(),
            start: 0,
            position: 0,
            is_cut_short: false,
            is_plain_file: metadata.is_file() && !is_compressed,
            file_bytes: metadata.len(),
            file_bytes_read,
            progress,
        };
        stream.read_more(CHUNK_BYTES)?;
        Ok(stream)
    }

    /// For a format that is read twice.
    pub fn rewind(&mut self) -> Result<()> {
        if !self.path.is_file() {
            bail!("it has to be read twice, which a pipe cannot be; save it to a file");
        }
        *self = Self::open(self.path, self.progress)?;
        Ok(())
    }

    /// What has been read and not yet consumed.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
        self.position += count as u64;
    }

    /// The offset of [`Self::bytes`] in the content.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether compressed data broke off.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// The content as a file in `folder`, unless it can be read straight from [`Self::path`].
    pub fn unpack(&mut self, suffix: &str, folder: &Path) -> Result<Option<NamedTempFile>> {
        if self.is_plain_file {
            return Ok(None);
        }
        let no_room = || format!("cannot unpack it into {folder:?} (free some space there)");
        let mut unpacked = NamedTempFile::with_suffix_in(suffix, folder).with_context(no_room)?;
        self.drain(|bytes| unpacked.write_all(bytes).with_context(no_room))?;
        Ok(Some(unpacked))
    }

    /// Adds to [`Self::bytes`], unless the content has ended. They double, up to about `enough`,
    /// so that a long value is scanned only a few times.
    pub fn read_more(&mut self, enough: usize) -> Result<bool> {
        let before = self.bytes().len();
        while self.add_chunk()? && self.bytes().len() < enough.min(2 * before) {}
        let read = self.file_bytes_read.load(Relaxed);
        (self.progress)((read as f64 / self.file_bytes.max(1) as f64).min(1.0));
        Ok(self.bytes().len() > before)
    }

    pub fn skip_to_end(&mut self) -> Result<()> {
        self.drain(|_| Ok(()))
    }

    /// Gives `take` all the rest, piece by piece.
    fn drain(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        loop {
            take(self.bytes())?;
            self.consume(self.bytes().len());
            if !self.read_more(0)? {
                return Ok(());
            }
        }
    }

    fn add_chunk(&mut self) -> Result<bool> {
        let mut chunk = match self.full.recv() {
            Ok(Ok(chunk)) => chunk,
            Ok(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                self.is_cut_short = true;
                return Ok(false);
            }
            Ok(Err(error)) => {
                return Err(error).context("it is damaged or unreadable (copy it again)");
            }
            Err(_) => return Ok(false),
        };
        if let Some(start) = MARGIN.checked_sub(self.bytes().len()) {
            chunk[start..MARGIN].copy_from_slice(self.bytes());
            std::mem::swap(&mut self.buffer, &mut chunk);
            self.start = start;
        } else {
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.buffer.extend(&chunk[MARGIN..]);
        }
        // The reader may have finished.
        let _ = self.spent.send(chunk);
        Ok(true)
    }
}

/// Also says whether the file is compressed.
fn decompress(mut file: Counted) -> io::Result<(Box<dyn Read + Send>, bool)> {
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(file);
    let buffered = |whole| BufReader::with_capacity(CHUNK_BYTES / 4, whole);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(buffered(whole))), true),
        // pzstd begins with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            let mut decoder = zstd::Decoder::with_buffer(buffered(whole))?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            (Box::new(decoder), true)
        }
        _ => (Box::new(whole), false),
    })
}

/// Ends with the content, after an error, or when the stream is dropped.
fn read_ahead(
    mut content: impl Read,
    full: &SyncSender<io::Result<Vec<u8>>>,
    reusable: &Receiver<Vec<u8>>,
) {
    loop {
        let mut chunk = reusable.try_recv().unwrap_or_default();
        chunk.resize(MARGIN + CHUNK_BYTES, 0);
        let mut filled = MARGIN;
        let outcome = loop {
            match content.read(&mut chunk[filled..]) {
                Ok(0) => break Ok(false),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
            if filled == chunk.len() {
                break Ok(true);
            }
        };
        chunk.truncate(filled);
        let is_heard = filled == MARGIN || full.send(Ok(chunk)).is_ok();
        match outcome {
            Ok(true) if is_heard => {}
            Ok(_) => return,
            Err(error) => return drop(full.send(Err(error))),
        }
    }
}

struct Counted(File, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

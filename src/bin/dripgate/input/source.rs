//! Opens files and standard input as plain UTF-8, and shows how much has been read.

use std::fs::{self, File};
use std::io::{self, Cursor, IsTerminal, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::ReplayArgs;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct Source {
    pub name: String,
    pub reader: Box<dyn Read + Send>,
}

/// A bar on standard error if that is a terminal. Dropping it clears it.
pub struct Progress(ProgressBar);

impl Progress {
    fn new(total_bytes: Option<u64>) -> Self {
        let (bar, template) = match total_bytes {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes}/{total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
        };
        Self(bar.with_style(ProgressStyle::with_template(template).expect("a valid template")))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

pub fn open_all(args: &ReplayArgs) -> Result<(Vec<Source>, Progress), String> {
    if args.files.is_empty() && io::stdin().is_terminal() {
        return Err(
            "name a log, as in `dripgate replay --policy 10/min access.log`, or pipe one in".into(),
        );
    }
    let standard_input = [PathBuf::from("-")];
    let paths = if args.files.is_empty() { &standard_input } else { &args.files[..] };
    // A bar would be drawn over the rows, whether they reach the terminal directly or by a pipe.
    let progress = if args.decisions && !output_is_a_file() {
        Progress(ProgressBar::hidden())
    } else {
        Progress::new(paths.iter().map(|path| size(path)).sum())
    };
    let open = |path: &PathBuf| {
        let name = path.display().to_string();
        match reader(path, &progress.0) {
            Ok(reader) => Ok(Source { name, reader }),
            Err(error) => Err(format!("{name}: {error}")),
        }
    };
    Ok((paths.iter().map(open).collect::<Result<_, _>>()?, progress))
}

fn output_is_a_file() -> bool {
    size(Path::new("/dev/stdout")).is_some()
}

/// `None` for a stream.
fn size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| metadata.len())
}

fn reader(path: &Path, bar: &ProgressBar) -> io::Result<Box<dyn Read + Send>> {
    let stored: Box<dyn Read + Send> =
        if path.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut stored = bar.wrap_read(stored);
    // By content, since standard input has no name.
    let mut magic = Vec::new();
    stored.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let is_gzip = magic == GZIP_MAGIC;
    let stored = Cursor::new(magic).chain(stored);
    let plain: Box<dyn Read + Send> =
        if is_gzip { Box::new(MultiGzDecoder::new(stored)) } else { Box::new(stored) };
    Ok(Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain)))
}

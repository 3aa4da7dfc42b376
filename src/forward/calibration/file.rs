//! Tells what a calibration file is, and reads it as plain text, as a table or as JSON.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::iter::from_fn;
use std::path::Path;

use regex::bytes::Regex;

use super::json::Records;
use super::passage::{
    BYTE_ORDER_MARK, LONGEST_PIECE, LONGEST_RECORD, PARTS, PIECE, Passage, Passages, end_of_piece,
    no_text_among, require_room, text_fields,
};
use crate::error::{AddContext, Error, Result, bail, ensure};

const UNPACK: &str = "unpack it first";
const EXPORT: &str = "write it as JSON Lines, for example with `to_json` of datasets or pandas";
/// Files that are not the text itself: how each starts, what it is, and the way out.
const OTHER_FILES: [(&[u8], &str, &str); 11] = [
    (b"version https://git-lfs", "a git-lfs pointer", "run `git lfs pull` in that repository"),
    (b"<!doctype html", "a web page", "download the raw file, and not the page that shows it"),
    (b"PAR1\x15", "a Parquet file", EXPORT),
    (b"ARROW1\0", "an Arrow file", EXPORT),
    (b"\xff\xff\xff\xff", "an Arrow file", EXPORT),
    (b"\x1f\x8b", "a gzip file", UNPACK),
    (b"\x28\xb5\x2f\xfd", "a zstd file", UNPACK),
    (b"\xfd7zXZ", "an xz file", UNPACK),
    (b"BZh91AY", "a bzip2 file", UNPACK),
    (b"PK\x03\x04", "a zip archive, a workbook or a file of PyTorch", "give the text that it holds"),
    (b"\x93NUMPY", "a NumPy array", "write each row as a line of JSON: {\"input_ids\": [1, 2]}"),
];

/// An object, or a list of objects, strings or numbers. Prose may start with `[1]` or `{{`.
const START_OF_JSON: &str =
    r#"^\s*((\[\s*)*\{\s*["']|(\[\s*)+("(\\.|[^"\\])*("\s*,|"\s*\]\s*$|$)|\d+\s*,|\]\s*$))"#;

/// The file's content, read as it is asked for.
pub fn open(path: &Path) -> Result<Passages> {
    let mut file = BufReader::with_capacity(PIECE, File::open(path)?);
    if file.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        file.consume(BYTE_ORDER_MARK.len());
    }
    let start = file.fill_buf()?;
    let starts_with = |mark: &[u8]| start.get(..mark.len()).is_some_and(|it| it.eq_ignore_ascii_case(mark));
    if let Some((_, what, way_out)) = OTHER_FILES.iter().find(|(mark, ..)| starts_with(mark)) {
        bail!("it is {what}, not UTF-8 text to calibrate on"; "{way_out}");
    }
    if start.contains(&0) {
        return Err(not_text());
    }
    let is_json = Regex::new(&format!("(?-u){START_OF_JSON}")).expect("a valid pattern").is_match(start);
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match extension.as_str() {
        "csv" | "tsv" => table(file),
        "json" | "jsonl" | "ndjson" => Ok(Box::new(Records::new(file))),
        _ if is_json => Ok(Box::new(Records::new(file))),
        _ => Ok(plain(file)),
    }
}

fn not_text() -> Error {
    Error::new("it is not UTF-8 text").hint("give plain text, JSON or CSV, uncompressed and saved as UTF-8")
}

fn text_of(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(not_text)?;
    Ok(text.replace("\r\n", "\n").replace('\u{feff}', ""))
}

/// Stretches of whole lines, but for a line that is longer than a piece.
fn plain(mut file: impl BufRead + 'static) -> Passages {
    let mut held = Vec::new();
    let mut has_begun = false;
    let mut next = move || -> Result<Option<Passage>> {
        while held.len() < PIECE || !held.ends_with(b"\n") && held.len() < LONGEST_PIECE {
            let room = (LONGEST_PIECE - held.len()) as u64;
            if file.by_ref().take(room).read_until(b'\n', &mut held)? == 0 {
                break;
            }
            has_begun |= !held.trim_ascii().is_empty();
            if !has_begun {
                held.clear();
            }
        }
        let end = if held.len() == LONGEST_PIECE { end_of_piece(&held) } else { held.len() };
        let text = text_of(held.drain(..end).as_slice())?;
        Ok((end > 0).then_some(Passage::Text(text)))
    };
    Box::new(from_fn(move || next().transpose()))
}

/// The first line of a table.
struct Header {
    delimiter: u8,
    names: Vec<String>,
    /// The columns that hold text, in reading order.
    columns: Vec<usize>,
}

impl Header {
    /// The delimiter is the one under which the header names a column of text.
    fn find(start: &[u8]) -> Result<Self> {
        let mut headers = [b',', b';', b'\t'].map(|delimiter| Self::read(start, delimiter)).into_iter();
        let header = headers.find(|header| !header.columns.is_empty());
        header.ok_or_else(|| {
            let error = no_text_among(&Self::read(start, b',').names);
            error.context("line 1").hint("start it with a header that has a column `text`")
        })
    }

    fn read(start: &[u8], delimiter: u8) -> Self {
        let mut rows = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(start);
        let cells = rows.byte_headers().into_iter().flatten();
        let names: Vec<String> =
            cells.map(|name| String::from_utf8_lossy(name).trim().to_lowercase()).collect();
        let column = |field: &str| names.iter().position(|name| name == field);
        let fields = text_fields(PARTS.into_iter(), |field| column(field).is_some());
        let columns = fields.into_iter().filter_map(column).collect();
        Self { delimiter, names, columns }
    }
}

/// The rows of a table whose first line names its columns.
fn table(mut file: impl BufRead + 'static) -> Result<Passages> {
    let Header { delimiter, names, columns } = Header::find(file.fill_buf()?)?;
    let mut rows =
        csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(file.take(LONGEST_RECORD));
    let text_of_row = move |row: &csv::ByteRecord| {
        let is_blank = row.as_slice().trim_ascii().is_empty();
        ensure!(
            is_blank || row.len() == names.len(),
            "it has {} columns, and the header {}", row.len(), names.len();
            "put text that has a {:?} in quotes", delimiter as char
        );
        let cells: Vec<&[u8]> = columns.iter().filter_map(|&column| row.get(column)).collect();
        text_of(&cells.join(&b'\n'))
    };
    let mut row = csv::ByteRecord::new();
    let mut next = move || -> Result<Option<Passage>> {
        rows.get_mut().set_limit(LONGEST_RECORD);
        if !rows.read_byte_record(&mut row).map_err(Error::new)? {
            return Ok(None);
        }
        let text = require_room(rows.get_ref().limit()).and_then(|()| text_of_row(&row));
        let text = text.with_context(|| format!("line {}", row.position().map_or(0, csv::Position::line)))?;
        Ok(Some(Passage::Text(text + "\n\n")))
    };
    Ok(Box::new(from_fn(move || next().transpose())))
}

//! RMM's CSV log: `Thread,Time,Action,Pointer,Size,Stream`. Columns are found by name, or with no
//! header by that order. cupool's recorder adds rows for graph memory.

use std::io::{self, BufRead, BufReader, Read};

use csv::{ByteRecord, ReaderBuilder};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::allowance::Allowance;
use super::ledger::{Ledger, Row};
use super::{Error, MAX_ROWS, Refusal, Trace};

const MAX_TEXT_BYTES: u64 = 4 << 30;
const MAX_ROW_BYTES: u64 = 64 << 10;
/// How far down the header or the first row may stand, below a title.
const MAX_HEADER_LINE: u64 = 100;

#[derive(Clone, Copy)]
enum Verb {
    Allocate,
    Free,
    Fail,
    Hold,
    Release,
}

/// What the `Action` column may say.
const VERBS: [(&str, Verb); 6] = [
    ("allocate", Verb::Allocate),
    ("free", Verb::Free),
    ("deallocate", Verb::Free),
    ("allocate failure", Verb::Fail),
    ("graph hold", Verb::Hold),
    ("graph release", Verb::Release),
];

fn verb(field: &str) -> Option<Verb> {
    VERBS.iter().find(|(name, _)| field.eq_ignore_ascii_case(name)).map(|&(_, verb)| verb)
}

pub fn read(input: impl Read, allowance: &Allowance) -> Result<Trace, Error> {
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input);
    let lines = Lines { text, after_cr: false, has_ended: false, read_bytes: 0, row_bytes: 0 };
    let (mut lines, mut record) = (BufReader::new(lines), ByteRecord::new());
    let (columns, header_line) = find_columns(&mut lines, &mut record)?;
    let mut ledger = Ledger::default();
    columns.enter(&record, &mut ledger).map_err(|cause| Error::new(Some(header_line), cause))?;
    let mut reader = dialect(columns.delimiter).from_reader(lines);
    loop {
        let start = header_line + reader.position().line();
        if !reader.read_byte_record(&mut record).map_err(|cause| Error::new(Some(start), cause))? {
            return ledger.finish().map_err(|cause| Error::new(None, cause));
        }
        reader.get_mut().get_mut().row_bytes = 0;
        // The reader stands on the line after a row, unless the file ends with no newline.
        let is_unended = reader.get_ref().get_ref().has_ended;
        let line = Some(start.max(header_line + reader.position().line() - u64::from(!is_unended)));
        if reader.position().record() > MAX_ROWS {
            return Err(Error::new(line, format!("more rows than the limit of {MAX_ROWS}")));
        }
        if is_unended {
            columns.complete(&mut record, ledger.streams());
        }
        (columns.enter(&record, &mut ledger))
            .and_then(|()| allowance.check(ledger.host_bytes()))
            .map_err(|cause| match is_unended {
                true => format!("{cause}; if the log was cut short, delete this last line"),
                false => cause,
            })
            .map_err(|cause| Error::new(line, cause))?;
    }
}

fn dialect(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

/// Ends every line with `\n` alone, so that line numbers are true, and enforces the limits.
struct Lines<R> {
    text: R,
    after_cr: bool,
    has_ended: bool,
    read_bytes: u64,
    /// Bytes read since the last whole row.
    row_bytes: u64,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(io::Error::other(
                "the row is longer than the limit of 64 KiB, or a quote is not closed",
            ));
        }
        if self.read_bytes > MAX_TEXT_BYTES {
            return Err(io::Error::other("the log is longer than the limit of 4 GiB"));
        }
        let count = self.text.read(buffer)?;
        self.has_ended = count == 0;
        self.read_bytes += count as u64;
        self.row_bytes += count as u64;
        let mut kept = 0;
        for index in 0..count {
            let byte = buffer[index];
            buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += usize::from(!(self.after_cr && byte == b'\n'));
            self.after_cr = byte == b'\r';
        }
        if kept == 0 && count > 0 { self.read(buffer) } else { Ok(kept) }
    }
}

/// Reads up to the header, or else the first row, and leaves that in `record`. Also returns its line.
fn find_columns(
    lines: &mut impl BufRead,
    record: &mut ByteRecord,
) -> Result<(Columns, u64), Error> {
    let mut text = Vec::new();
    for line in 1..=MAX_HEADER_LINE {
        text.clear();
        lines.read_until(b'\n', &mut text).map_err(|cause| Error::new(Some(line), cause))?;
        for delimiter in *b",;\t|" {
            if dialect(delimiter).from_reader(&text[..]).read_byte_record(record).is_err() {
                continue;
            }
            if column(record, "Action").is_some() {
                let columns = Columns::named(record, delimiter);
                return Ok((columns.map_err(|cause| Error::new(Some(line), cause))?, line));
            }
            if let Some(columns) = Columns::of_row(record, delimiter) {
                return Ok((columns, line));
            }
        }
    }
    Err(Error::new(
        Some(1),
        "neither a PyTorch snapshot nor an RMM log, whose rows are \
         Thread,Time,Action,Pointer,Size,Stream",
    ))
}

fn column(names: &ByteRecord, name: &str) -> Option<usize> {
    names.iter().position(|field| clean(field).eq_ignore_ascii_case(name))
}

/// A field without its padding. Bytes that are not text read as a field that nothing matches.
fn clean(field: &[u8]) -> &str {
    str::from_utf8(field)
        .unwrap_or("\u{fffd}")
        .trim_matches(|c: char| c.is_whitespace() || c == '"')
}

struct Columns {
    delimiter: u8,
    /// How many fields the header or the first row has.
    width: usize,
    action: usize,
    pointer: usize,
    size: usize,
    stream: usize,
}

impl Columns {
    fn named(names: &ByteRecord, delimiter: u8) -> Result<Self, String> {
        let find = |name| column(names, name).ok_or(format!("the header has no {name} column"));
        Ok(Self {
            delimiter,
            width: names.len(),
            action: find("Action")?,
            pointer: find("Pointer")?,
            size: find("Size")?,
            stream: find("Stream")?,
        })
    }

    /// The columns of a log that has lost its header, if this is one of its rows.
    fn of_row(row: &ByteRecord, delimiter: u8) -> Option<Self> {
        let action = row.iter().position(|field| verb(clean(field)).is_some())?;
        let (width, pointer, size, stream) = (row.len(), action + 1, action + 2, action + 3);
        let is_row = stream < width && handle("", clean(&row[pointer])).is_ok();
        is_row.then_some(Self { delimiter, width, action, pointer, size, stream })
    }

    /// Completes the stream of a last row, if the file was cut inside that of a known stream.
    fn complete(&self, row: &mut ByteRecord, known: &[u64]) {
        let Some(text) = row.get(self.stream).filter(|_| row.len() == self.stream + 1) else {
            return;
        };
        let text = clean(text).to_ascii_lowercase();
        if handle("", &text).is_ok_and(|stream| known.contains(&stream)) {
            return;
        }
        // These are how `%p` prints on Linux and on Windows, and how `%x` does.
        let mut spellings = known
            .iter()
            .flat_map(|it| [format!("{it:#x}"), format!("{it:016x}"), format!("{it:x}")]);
        if let Some(whole) = spellings.find(|spelling| spelling.starts_with(&text)) {
            row.truncate(self.stream);
            row.push_field(whole.as_bytes());
        }
    }

    fn enter(&self, record: &ByteRecord, ledger: &mut Ledger) -> Result<(), String> {
        let field = |column| record.get(column).map_or("", clean);
        match verb(field(self.action)) {
            Some(Verb::Allocate) => ledger.allocate(self.row(record)?),
            Some(Verb::Free) => ledger.free(self.row(record)?),
            Some(Verb::Hold) => ledger.hold(Some(ledger.position()), self.row(record)?),
            Some(Verb::Release) => self.row(record).map(|row| ledger.release(row.range())),
            Some(Verb::Fail) => {
                // No replay rests on this row, so a size that is rounded or cut is only unknown.
                let bytes =
                    self.check_width(record).and(size(field(self.size), self.delimiter)).ok();
                let stream = handle("", field(self.stream)).ok();
                ledger.fail(Refusal { bytes, stream, ..Refusal::default() });
                Ok(())
            }
            // A header, which comes again where logs were joined, or a spreadsheet's empty row.
            None if field(self.action).eq_ignore_ascii_case("Action") => Ok(()),
            None if record.iter().all(|field| clean(field).is_empty()) => Ok(()),
            None => {
                self.check_width(record)?;
                let action = quote(field(self.action));
                Err(format!("Action {action} is not allocate, free or allocate failure"))
            }
        }
    }

    fn check_width(&self, record: &ByteRecord) -> Result<(), String> {
        let short = record.len() <= self.action.max(self.pointer).max(self.size).max(self.stream);
        if short || record.iter().skip(self.width).any(|field| !clean(field).is_empty()) {
            return Err(format!(
                "{} fields where the log has {} columns",
                record.len(),
                self.width
            ));
        }
        Ok(())
    }

    fn row(&self, record: &ByteRecord) -> Result<Row, String> {
        self.check_width(record)?;
        Ok(Row {
            address: handle("Pointer", clean(&record[self.pointer]))?,
            bytes: size(clean(&record[self.size]), self.delimiter)?,
            stream: handle("Stream", clean(&record[self.stream]))?,
            stack: 0,
        })
    }
}

/// A pointer as `%p` prints it on Linux or Windows.
fn handle(column: &str, text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).map_err(|_| refusal(column, text, "a hexadecimal address"))
}

/// A count of bytes, which a spreadsheet may have given grouped digits or zero decimals.
fn size(text: &str, delimiter: u8) -> Result<u64, String> {
    if let Ok(bytes) = text.parse() {
        return Ok(bytes);
    }
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
    let groups: Vec<_> =
        whole.unwrap_or(text).split([',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}']).collect();
    // In `12.500` the mark may be a decimal one, unless it is the comma of a comma-separated file.
    let decimal = text.contains('.') || (text.contains(',') && delimiter != b',');
    if whole.is_none() && decimal && groups.len() == 2 && groups[1].len() == 3 {
        return Err(format!("Size {} is ambiguous: save sizes as plain digits", quote(text)));
    }
    let grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|g| g.len() == 3);
    let bytes = groups.concat().parse().ok().filter(|_| grouped || groups.len() == 1);
    bytes.ok_or_else(|| refusal("Size", text, "a whole number of bytes"))
}

fn refusal(column: &str, text: &str, wanted: &str) -> String {
    let rounded = text.contains("E+") || text.contains("e+");
    let hint = if rounded { ": a spreadsheet has rounded it, so use the original log" } else { "" };
    format!("{column} {} is not {wanted}{hint}", quote(text))
}

/// The start of a field, with control characters escaped.
fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

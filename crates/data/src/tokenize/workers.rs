//! The threads that read and tokenize files, keeping the order of the rows.
//!
//! One thread reads batches, a pool parses, renders and tokenizes each, and the caller's thread writes. Only a
//! few batches exist at a time, so memory does not grow with the data.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use anyhow::{Context, Result};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::labels::Labeler;
use super::piece_cache::{PieceCache, PieceTable};
use crate::diagnostics::{Diagnostic, DiagnosticCounts, Diagnostics};
use crate::read::{Body, DataFile, Record, each_record};
use crate::rows::{Example, Field, Schema};
use crate::store::{Cache, DatasetWriter, StoredRow};

/// The input for each thread in a batch. It is large enough that waiting for the slowest thread costs little.
const BATCH_BYTES_PER_THREAD: usize = 512 << 10;
/// What a row costs besides its text, so that a batch of tiny rows is bounded too.
const ROW_OVERHEAD: usize = 256;

/// Records, each with the index of its file.
type Batch = Vec<(usize, Record)>;

/// The file's index, the record's number, and what became of it.
type Converted = (usize, u64, Result<TokenizedRow>);

struct TokenizedRow {
    words: StoredRow,
    diagnostics: Diagnostics,
    /// The names of the row's fields that were not read.
    unread: Vec<String>,
}

pub(crate) struct Workers<'a> {
    labeler: &'a Labeler<'a>,
    pool: ThreadPool,
    /// There is one table for each thread of the pool, so the locks are never contended.
    tables: Vec<Mutex<PieceTable>>,
}

impl<'a> Workers<'a> {
    pub(crate) fn new(labeler: &'a Labeler<'a>, threads: Option<usize>) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = threads.filter(|&threads| threads > 0).map_or(cores, |threads| threads.min(cores));
        // MiniJinja recurses as deep as a template asks, up to its own limit.
        let pool = ThreadPoolBuilder::new().num_threads(threads).stack_size(32 << 20).build()?;
        Ok(Self { labeler, pool, tables: (0..threads).map(|_| Mutex::default()).collect() })
    }

    /// Writes the rows numbered `wanted`, counting on from one file to the next.
    pub(crate) fn tokenize(
        &self,
        files: &[DataFile],
        schema: &Schema,
        wanted: Range<usize>,
        writer: &mut DatasetWriter,
        cache: &Cache,
    ) -> Result<DiagnosticCounts> {
        let batch_bytes = BATCH_BYTES_PER_THREAD * self.tables.len();
        let (send_read, read) = mpsc::sync_channel(1);
        let (send_done, done) = mpsc::sync_channel(1);
        thread::scope(|scope| {
            let reader = scope.spawn(move || read_batches(files, schema, wanted, batch_bytes, &send_read));
            scope.spawn(move || {
                let mut shared = PieceTable::default();
                read.into_iter().try_for_each(|batch| {
                    send_done.send(self.convert(batch, schema, &shared)).ok()?;
                    (0..self.tables.len()).for_each(|thread| shared.merge_from(&mut self.table(thread)));
                    Some(())
                })
            });
            let write = || {
                let mut counts = DiagnosticCounts::default();
                for (file, number, converted) in done.into_iter().flatten() {
                    let place = || files[file].place(number);
                    let TokenizedRow { words, diagnostics, unread } = converted.with_context(place)?;
                    writer.push(&words).with_context(|| cache.unwritable())?;
                    diagnostics.into_iter().for_each(|diagnostic| counts.add(diagnostic, 1, place));
                    counts.add_unread(unread);
                }
                anyhow::Ok(counts)
            };
            // The writer's error is about an earlier row than the reader's.
            let (written, read) = (write(), reader.join());
            let counts = written?;
            read.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(counts)
        })
    }

    fn table(&self, thread: usize) -> MutexGuard<'_, PieceTable> {
        self.tables[thread].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tokenizes a batch. Rows after the first failure may be skipped, since each could use up a template's
    /// whole fuel budget.
    fn convert(&self, batch: Batch, schema: &Schema, shared: &PieceTable) -> Vec<Converted> {
        let first_failure = AtomicUsize::new(usize::MAX);
        let convert = |(index, (file, record)): (usize, (usize, Record))| {
            if index > first_failure.load(Ordering::Relaxed) {
                return None;
            }
            let local = &mut self.table(self.pool.current_thread_index().unwrap_or_default());
            let converted = self.convert_row(record.body, schema, &mut PieceCache { shared, local });
            if converted.is_err() {
                first_failure.fetch_min(index, Ordering::Relaxed);
            }
            Some((file, record.number, converted))
        };
        self.pool.install(|| batch.into_par_iter().with_max_len(16).enumerate().filter_map(convert).collect())
    }

    fn convert_row(&self, body: Body, schema: &Schema, piece_cache: &mut PieceCache) -> Result<TokenizedRow> {
        let mut fields = body.parse(schema)?;
        let lacks_named_field =
            schema.prefers_text && (!fields.has(Field::Text) || fields.has(Field::InputIds));
        let (row, mut diagnostics) = self.labeler.label(Example::new(&mut fields, schema)?, piece_cache)?;
        diagnostics.extend(lacks_named_field.then_some(Diagnostic::TextFieldUnused));
        Ok(TokenizedRow { words: StoredRow::from(&row), diagnostics, unread: fields.unread() })
    }
}

fn read_batches(
    files: &[DataFile],
    schema: &Schema,
    wanted: Range<usize>,
    batch_bytes: usize,
    batches: &mpsc::SyncSender<Batch>,
) -> Result<()> {
    let (mut batch, mut bytes, mut row) = (Batch::new(), 0, 0);
    let outcome = each_record(files, schema, "Tokenizing", |file, record| {
        if wanted.contains(&row) {
            bytes += record.bytes + ROW_OVERHEAD;
            batch.push((file, record));
        }
        row += 1;
        if bytes >= batch_bytes {
            bytes = 0;
            if batches.send(std::mem::take(&mut batch)).is_err() {
                return ControlFlow::Break(());
            }
        }
        if row >= wanted.end { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    // The receiver is gone only after an error in an earlier row, and that error is the one to report.
    let _ = batches.send(batch);
    outcome
}

//! The sinks that write files. `cargo xtask interop` gives the same files to their real readers.

use std::fs;
use std::path::{Path, PathBuf};

use crc::{CRC_32_ISO_HDLC, Crc};
use tempfile::tempdir;

use super::{finished, log, record, samples, settings, sinks, start, train};
use crate::WandbRunPath;
use crate::journal::Run;
use crate::sinks::sink::Sink;
use crate::sinks::tensorboard::TensorBoard;
use crate::sinks::wandb::{Delivery, write_offline};

fn only_entry(dir: &Path) -> PathBuf {
    let entries: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(entries.len(), 1, "{entries:?}");
    entries[0].clone()
}

fn occurrences(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).filter(|window| *window == part).count()
}

#[test]
fn a_restart_completes_tensorboards_file_with_the_same_bytes() {
    let dir = tempdir().unwrap();
    record(dir.path(), start(sinks("tensorboard", &[]).unwrap()), 0, |journal| train(journal, 1..=4));
    let run = &Run::all(dir.path()).unwrap()[0];
    TensorBoard.follow(run, &finished()).unwrap();
    let path = only_entry(&only_entry(&dir.path().join("runs")));
    let whole = fs::read(&path).unwrap();
    // The first record's length, 24, and that length's masked checksum, as in every TensorBoard file.
    assert_eq!(whole[..12], *b"\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22");
    assert_eq!(occurrences(&whole, &[&b"train/loss\x15"[..], &0.25_f32.to_le_bytes()].concat()), 1);
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    TensorBoard.follow(run, &finished()).unwrap();
    assert_eq!(fs::read(&path).unwrap(), whole);
}

#[test]
fn tensorboard_gets_a_scalar_of_zero_at_step_zero() {
    let dir = tempdir().unwrap();
    record(dir.path(), start(sinks("tensorboard", &[]).unwrap()), 0, |journal| {
        journal.append(log(0, &[("learning_rate", 0.0)]));
    });
    TensorBoard.follow(&Run::all(dir.path()).unwrap()[0], &finished()).unwrap();
    let file = fs::read(only_entry(&only_entry(&dir.path().join("runs")))).unwrap();
    // 0x15 is the key of `simple_value`. Without that field, TensorBoard would not see a scalar.
    assert_eq!(occurrences(&file, b"train/learning_rate\x15\0\0\0\0"), 1);
}

#[test]
fn tensorboard_gets_each_sample_as_code_blocks() {
    let dir = tempdir().unwrap();
    record(dir.path(), start(sinks("tensorboard", &[]).unwrap()), 0, |journal| {
        journal.append(samples(3, &[("a", "b"), ("Why?", "```\r![](x)\r\n# So")]));
    });
    TensorBoard.follow(&Run::all(dir.path()).unwrap()[0], &finished()).unwrap();
    let file = fs::read(only_entry(&only_entry(&dir.path().join("runs")))).unwrap();
    assert_eq!(occurrences(&file, b"samples/2/text_summary"), 1);
    let text = b"Prompt\n\n    Why?\n\nCompletion\n\n    ```\n    ![](x)\n    # So\n    [end_token]";
    assert_eq!(occurrences(&file, text), 1);
}

#[test]
fn an_offline_log_is_made_of_checksummed_chunks_that_cross_no_block() {
    let dir = tempdir().unwrap();
    let env = [("WANDB_MODE", "offline"), ("WANDB_DIR", dir.path().to_str().unwrap()), ("WANDB_RUN_ID", "x")];
    let mut start = start(sinks("wandb", &env).unwrap());
    start.config.insert("three blocks".into(), "x".repeat(70_000).into());
    record(dir.path(), start, 2, |journal| train(journal, 1..=400));
    let (run, settings, ctx) = (&Run::all(dir.path()).unwrap()[0], settings(&env).unwrap(), finished());
    assert_eq!(
        write_offline(&Delivery::new(run, &settings, &WandbRunPath::default(), &ctx).unwrap()).unwrap(),
        2
    );

    let file = fs::read(dir.path().join("wandb/latest-run/run-x.wandb")).unwrap();
    let (mut records, mut kinds) = (Vec::<Vec<u8>>::new(), Vec::new());
    for (i, block) in file.chunks(32_768).enumerate() {
        let mut rest = if i == 0 { block.strip_prefix(b":W&B\xE1\xBE\0").unwrap() } else { block };
        while rest.len() >= 7 {
            let chunk;
            (chunk, rest) = rest.split_at(7 + usize::from(u16::from_le_bytes([rest[4], rest[5]])));
            assert_eq!(chunk[..4], Crc::<u32>::new(&CRC_32_ISO_HDLC).checksum(&chunk[6..]).to_le_bytes());
            kinds.push(chunk[6]);
            records.extend((chunk[6] <= 2).then(Vec::new));
            records.last_mut().unwrap().extend(&chunk[7..]);
        }
    }
    assert_eq!(kinds[..4], [2, 3, 4, 1]);
    let is_history = |record: &&Vec<u8>| record[0] == 2 << 3 | 2;
    assert_eq!(records.iter().filter(is_history).count(), 400);
    let first_row = records.iter().find(is_history).unwrap();
    assert!(first_row.ends_with(b"\x12\0"), "step 0 is an empty HistoryStep, and not a missing one");
    assert_eq!(records.last().unwrap(), b"\x92\x01\x02\x08\x02", "the exit record, with code 2");
}

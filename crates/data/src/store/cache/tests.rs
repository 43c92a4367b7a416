use std::thread;

use super::*;
use crate::store::StoredRow;
use crate::store::sequence::Sequence;

/// A cache that keeps only what is in use.
fn cache(root: &Path) -> Cache {
    Cache { limit: 0, ..Cache::new(Some(root)).unwrap() }
}

fn row(length: usize) -> StoredRow {
    StoredRow::from(&Sequence {
        tokens: vec![1; length],
        labels: vec![1; length],
        breaks: Vec::new(),
        source: 0,
        is_undesirable: false,
    })
}

fn get(cache: &Cache, key: u32) -> (PathBuf, Dataset) {
    cache.get("rows", &key, |writer| Ok(writer.push(&row(3))?)).unwrap()
}

#[test]
fn a_limit_needs_its_unit() {
    let parse = |text: &str| eviction::parse_limit(text.as_ref()).ok();
    assert_eq!(parse(""), Some(20_000_000_000));
    assert_eq!(["0", "1.5 kB", "2MiB", "None"].map(parse), [0, 1500, 2 << 20, u64::MAX].map(Some));
    assert_eq!(["50", "-1GB", "GB", "5 apples", "1e3"].map(parse), [None; 5]);
}

#[test]
fn jobs_that_evict_all_they_can_never_take_a_file_from_each_other() {
    let root = tempfile::tempdir().unwrap();
    let job = || {
        for round in 0..100 {
            let cache = cache(root.path());
            let (path, _rows) = get(&cache, round % 3);
            cache.evict();
            assert!(matches!(find(&path), Lookup::Valid(_)));
            assert_eq!(cache.warnings(), [""; 0]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(job))));
    cache(root.path()).evict();
    assert_eq!(fs::read_dir(root.path().join("data")).unwrap().count(), 0);
}

#[test]
fn a_half_written_file_is_evicted_only_when_its_job_is_gone() {
    let root = tempfile::tempdir().unwrap();
    let (writing, other) = (cache(root.path()), cache(root.path()));
    let mut partial = PathBuf::new();
    let build = |writer: &mut DatasetWriter| {
        writer.push(&row(1 << 18))?;
        other.evict();
        let mut paths = fs::read_dir(&other.folder)?.map(|entry| entry.unwrap().path());
        partial = paths.find(|path| path.metadata().unwrap().len() > 0).unwrap();
        Ok(())
    };
    writing.get("rows", &0, build).unwrap();
    fs::write(&partial, "left by a killed job").unwrap();
    other.evict();
    assert!(!partial.exists());
}

#[test]
fn a_file_that_can_be_neither_used_nor_removed_is_skipped() {
    let root = tempfile::tempdir().unwrap();
    let cache = cache(root.path());
    // Permissions would not stop root, but a folder does.
    let taken = cache.path("rows", &0, 0).unwrap();
    fs::create_dir_all(&taken).unwrap();
    let (path, rows) = get(&cache, 0);
    assert!(path != taken && rows.len() == 1);
    assert_eq!(cache.get::<()>("rows", &0, |_| panic!("it is built twice")).unwrap().0, path);
}

#[test]
fn verifying_a_file_does_not_make_it_resident() {
    let root = tempfile::tempdir().unwrap();
    let row = row(1 << 16);
    let build = |writer: &mut DatasetWriter| Ok((0..64).try_for_each(|_| writer.push(&row))?);
    cache(root.path()).get("rows", &0, build).unwrap();
    let (path, _rows) = get(&cache(root.path()), 0);
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let (_, mapping) = maps.split_once(path.to_str().unwrap()).unwrap();
    let resident = mapping.lines().find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB")).unwrap();
    let resident = 1024 * resident.trim().parse::<u64>().unwrap();
    assert!(resident < path.metadata().unwrap().len() / 4, "{resident}");
}

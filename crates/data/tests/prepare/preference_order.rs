//! How preference rows are truncated, split, ordered, counted and cached.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardtune_data::{ModelLimits, Prepared, Split, Statistics};

use crate::{Case, LIMITS, assert_warns};

fn pair(prompt: &str, chosen: &str, rejected: &str) -> Value {
    json!({"prompt": prompt, "chosen": chosen, "rejected": rejected})
}

/// Pairs whose texts tell their number: `7:` with `c7` and `r7`.
fn numbered_pairs(count: usize) -> Vec<Value> {
    (0..count).map(|n| pair(&format!("{n}:"), &format!("c{n}"), &format!("r{n}"))).collect()
}

/// The text of each document of each row, KL documents too, without BOS and EOS.
fn documents(case: &Case, prepared: &Prepared) -> Vec<Vec<String>> {
    let dataset = prepared.open().unwrap();
    let texts = |row: shardtune_data::Row| {
        row.documents()
            .map(|range| case.tokenizer.inner().decode(&row.tokens()[range], true).unwrap())
            .collect()
    };
    (0..dataset.len()).map(|index| texts(dataset.row(index))).collect()
}

fn with(options: &Value, more: Value) -> Value {
    let mut options = options.clone();
    options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    options
}

#[test]
fn each_document_of_a_pair_is_truncated_by_itself() {
    let case = Case::new();
    let options =
        case.rows(&[pair("abc", "1", "23456"), pair("abcde", "1", "2")], json!({"row_kind": "paired"}));
    let prepared = case.prepare(&with(&options, json!({"max_length": 6})));
    assert_eq!(case.show(&prepared), ["<s>abc⟦1</s>⟧|<s>abc⟦23⟧"]);
    let Statistics { rows_read, rows, rows_dropped, rows_truncated, tokens_truncated, .. } =
        prepared.statistics;
    assert_eq!((rows_read, rows, rows_dropped, rows_truncated, tokens_truncated), (2, 1, 1, 2, 8));
    let Statistics { tokens, targets, longest_row, longest_document, longest_read, .. } = prepared.statistics;
    assert_eq!((tokens, targets, longest_row, longest_document, longest_read), (12, 4, 12, 6, 10));
    let limits = ModelLimits { max_positions: Some(10), ..LIMITS };
    case.try_prepare(&options, Split::Train, limits).unwrap();

    let keep_end = with(&options, json!({"max_length": 4, "truncation_mode": "keep_end"}));
    assert_eq!(case.shown(&keep_end), ["bc⟦1</s>⟧|4⟦56</s>⟧", "de⟦1</s>⟧|de⟦2</s>⟧"]);
    let older = with(&options, json!({"max_length": 6, "max_prompt_length": 2, "max_completion_length": 3}));
    assert_eq!(case.shown(&older), ["bc⟦1</s>⟧|bc⟦234⟧", "de⟦1</s>⟧|de⟦2</s>⟧"]);
    case.refuses(
        &with(&options, json!({"max_length": 4})),
        "--max_length truncates 2 rows; raise it, up to 10",
    );
    case.refuses(&with(&options, json!({"max_completion_length": 0})), "must be at least 1");
    let no_end = case.prepare(&with(&options, json!({"max_completion_length": 1})));
    assert_warns(&no_end, "learn to stop. Raise --max_completion_length");
}

#[test]
fn identical_pairs_are_kept_and_counted() {
    let case = Case::new();
    let rows = [
        pair("Q", "skipped", "skipped"),
        pair("Q", "A", "B"),
        pair("Q", "long A", "long B"),
        pair("Q", "A", "A"),
        pair("dropped", "A", "A"),
        pair("Q", "B", "B</s>"),
    ];
    let options = case.rows(&rows, json!({"max_length": 6, "dataset_train_split": "train[1:]"}));
    for (kind, kept) in [("paired", 4), ("unpaired", 8)] {
        let prepared = case.prepare(&with(&options, json!({"row_kind": kind})));
        assert_eq!(prepared.statistics.rows, kept);
        assert!(
            prepared.statistics.to_string().ends_with("; 2 pairs identical; 1 pair identical once truncated")
        );
        let path = case.path("rows.jsonl");
        assert_warns(&prepared, &format!("are identical in 2 rows (first: {}: line 4)", path.display()));
        assert_warns(&prepared, &format!("answer identical in 1 row (first: {}: line 3)", path.display()));
    }
}

#[test]
fn kto_splits_then_drops_then_shuffles_then_rotates_the_answers() {
    let case = Case::new();
    let mut rows = numbered_pairs(5);
    rows.insert(2, pair("too long a prompt", "A", "B"));
    let options = case.rows(&rows, json!({"row_kind": "unpaired", "max_length": 8, "kl_batch_size": 4}));
    let prepared = case.prepare(&options);
    // NumPy's permutation of ten under the seed 42 is 5 6 0 7 3 2 4 9 1 8.
    let rows: Vec<String> = documents(&case, &prepared).iter().map(|row| row.join(" ")).collect();
    let wanted = "0:r0 0:r2, 1:r1 1:r0, 0:c0 0:r1, 2:r2 2:c0, 3:c3 3:r4, 2:c2 2:c3, 4:c4 4:c2, 4:r4 4:c4, 1:c1 1:r3, 3:r3 3:c1";
    assert_eq!(rows.join(", "), wanted);
    let dataset = prepared.open().unwrap();
    for (index, text) in rows.iter().enumerate() {
        assert_eq!(dataset.row(index).is_desirable(), text[2..].starts_with('c'));
    }
    let Statistics { rows_read, rows_dropped, rows_undesirable, .. } = prepared.statistics;
    assert_eq!((rows_read, rows_dropped, rows_undesirable), (12, 2, 5));
}

#[test]
fn a_kl_document_has_the_whole_answer_up_to_its_own_limit() {
    let case = Case::new();
    let labelled = |prompt, answer| json!({"prompt": prompt, "completion": answer, "label": true});
    let mut options =
        case.rows(&[labelled("abcd", "12345"), labelled("x", "")], json!({"row_kind": "unpaired"}));
    options = with(
        &options,
        json!({"max_length": 7, "kl_batch_size": 2, "eval_dataset_name": options["dataset_name"]}),
    );
    let prepared = case.try_prepare(&options, Split::Eval, LIMITS).unwrap();
    assert_eq!(documents(&case, &prepared), [["abcd12", "abcd"], ["x", "x12345"]]);
    let row = prepared.open().unwrap();
    let trained: Vec<usize> = (0..10).filter(|&position| row.row(1).label(position).is_some()).collect();
    assert_eq!(trained, [2, 5, 6, 7, 8, 9]);
    let Statistics { tokens, targets, kl_tokens, kl_targets, longest_row, .. } = prepared.statistics;
    assert_eq!((tokens, targets, kl_tokens, kl_targets, longest_row), (10, 3, 13, 6, 7));

    let uncut = case.try_prepare(&with(&options, json!({"max_length": null})), Split::Eval, LIMITS).unwrap();
    assert_eq!((uncut.statistics.longest_row, uncut.statistics.longest_document), (11, 11));
}

#[test]
fn pairs_are_split_a_thousand_at_a_time_across_a_mixture() {
    let case = Case::new();
    let mut options = case.rows(&numbered_pairs(1002), json!({"row_kind": "unpaired"}));
    options["eval_dataset_name"] = options["dataset_name"].clone();
    let rows = documents(&case, &case.try_prepare(&options, Split::Eval, LIMITS).unwrap()).concat();
    assert_eq!(rows[999..1001], ["999:c999", "0:r0"]);
    assert_eq!(rows[2000..], ["1000:c1000", "1001:c1001", "1000:r1000", "1001:r1001"]);

    let labelled =
        case.write("labelled.jsonl", json!({"prompt": "Q:", "completion": "A", "label": false}).to_string());
    let sources = json!([{"path": options["dataset_name"], "split": "train[:2]"}, {"path": labelled}]);
    let mixed = case.prepare(&json!({"row_kind": "unpaired", "datasets": sources}));
    let dataset = mixed.open().unwrap();
    let rows = documents(&case, &mixed).concat().into_iter().enumerate();
    let mut rows: Vec<String> =
        rows.map(|(index, text)| format!("{text} {}", dataset.row(index).source())).collect();
    rows.sort();
    assert_eq!(rows, ["0:c0 0", "0:r0 0", "1:c1 0", "1:r1 0", "Q:A 1"]);
}

#[test]
fn a_hold_out_takes_whole_pairs() {
    let case = Case::new();
    let options = json!({"row_kind": "unpaired", "test_split_size": 0.25, "kl_batch_size": 4});
    let options = case.rows(&numbered_pairs(40), options);
    let [train, eval] = [Split::Train, Split::Eval].map(|split| {
        let rows = documents(&case, &case.try_prepare(&options, split, LIMITS).unwrap());
        // The numbers in both documents: no KL answer comes from the other side either.
        let words = rows.concat().join(":");
        let numbers: BTreeSet<String> = words.split(':').map(|word| word.replace(['c', 'r'], "")).collect();
        assert_eq!(rows.len(), 2 * numbers.len());
        numbers
    });
    assert_eq!((train.len(), eval.len()), (30, 10));
    assert!(train.is_disjoint(&eval));
}

#[test]
fn a_longer_stream_begins_with_the_rows_of_a_shorter_one() {
    let case = Case::new();
    let mut rows = numbered_pairs(2100);
    rows[3] = pair("too long a prompt", "A", "B");
    let options = case.rows(&rows, json!({"dataset_streaming": true, "max_length": 14, "kl_batch_size": 8}));
    for kind in ["paired", "unpaired"] {
        let stream = |rows: Option<usize>| {
            case.prepare(&with(&options, json!({"row_kind": kind, "rows_needed": rows})))
        };
        let whole = stream(None).open().unwrap();
        for rows in [16, 2000] {
            let prepared = stream(Some(rows));
            let Statistics { rows_read, rows_dropped, rows_undesirable, .. } = prepared.statistics;
            assert!(prepared.is_partial);
            assert_eq!((prepared.statistics.rows, rows_read - rows_dropped), (rows, rows));
            assert_eq!(prepared.fingerprint, whole.fingerprint_of_first(rows));
            assert_eq!((1..rows).contains(&rows_undesirable), kind == "unpaired");
        }
    }
}

#[test]
fn every_option_is_in_the_caches_key_and_every_label_in_the_fingerprint() {
    let case = Case::new();
    let chat =
        |answer: &str| json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": answer}]);
    let row = |n| json!({"messages": chat(&format!("c{n}")), "chosen": chat(&format!("c{n}")), "rejected": chat("r")});
    let options = case.rows(&(0..6).map(row).collect::<Vec<_>>(), json!({"row_kind": "unpaired"}));
    let changes = [
        json!({}),
        json!({"row_kind": "supervised"}),
        json!({"row_kind": "paired"}),
        json!({"seed": 1}),
        json!({"dataset_streaming": true, "seed": 2}),
        json!({"kl_batch_size": 2}),
        json!({"kl_batch_size": 3}),
        json!({"max_prompt_length": 2}),
        json!({"max_completion_length": 2}),
    ];
    let fingerprints = changes.clone().map(|change| case.prepare(&with(&options, change)).fingerprint);
    assert_eq!(BTreeSet::from(fingerprints).len(), changes.len());

    let labelled = |label| case.rows(&[json!({"messages": chat("A"), "label": label})], options.clone());
    assert_ne!(case.prepare(&labelled(true)).fingerprint, case.prepare(&labelled(false)).fingerprint);
}

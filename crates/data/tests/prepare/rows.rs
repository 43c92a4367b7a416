//! The kinds of row, truncation, warnings and errors.

use serde_json::json;
use shardtune_data::{ModelLimits, Preview, PreviewStyle, Split};

use crate::{Case, LIMITS, assert_warns};

#[test]
fn rows_of_every_kind_share_a_file() {
    let case = Case::new();
    let (ask, reply) =
        (json!({"role": "user", "content": "Q"}), json!({"role": "assistant", "content": "A"}));
    let rows = [
        json!({"text": "plain", "id": 1}),
        json!({"text": "ended</s>", "id": "two", "messages": null}),
        json!({"prompt": "2+2=", "completion": "4"}),
        json!({"messages": [ask, reply], "prompt": "only a note"}),
        json!({"prompt": [ask], "completion": [reply]}),
        json!({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}),
        json!({"input_ids": [32, 33, 34], "labels": [32, -100, 34]}),
    ];
    let prepared = case.prepare(&case.rows(&rows, json!({})));
    let chat = "<turn>⟦user:Q<end>\n<turn>assistant:A<end>\n⟧";
    let completed = "<turn>user:Q<end>\n<turn>assistant:⟦A<end>\n⟧";
    let expected = ["<s>⟦plain</s>⟧", "<s>⟦ended</s>⟧", "<s>2+2=⟦4</s>⟧", chat, completed, chat, "AB⟦C⟧"];
    assert_eq!(case.show(&prepared), expected);
    assert_eq!((prepared.warnings, prepared.end_of_turn_id), (vec![], Some(259)));
}

#[test]
fn options_choose_the_field_the_mask_and_the_end() {
    let case = Case::new();
    let row = [json!({"prompt": "p", "completion": "c", "body": "b"})];
    assert_eq!(case.shown(&case.rows(&row, json!({"completion_only_loss": false}))), ["<s>⟦pc</s>⟧"]);
    assert_eq!(case.shown(&case.rows(&row, json!({"dataset_text_field": "body"}))), ["<s>⟦b</s>⟧"]);
    let ended = case.prepare(&case.rows(&row, json!({"eos_token": "<end>"})));
    assert_eq!((case.show(&ended), ended.eos_token), (vec!["<s>p⟦c<end>⟧".into()], Some("<end>".into())));
    case.refuses(&case.rows(&row, json!({"eos_token": "<stop>"})), "\"<stop>\" is not a token");
    case.refuses(
        &case.rows(&row, json!({"assistant_only_loss": true})),
        "line 1: --assistant_only_loss needs messages",
    );
}

#[test]
fn pretokenized_rows_keep_their_labels_masks_and_documents() {
    let case = Case::new();
    let own = [json!({"input_ids": [1, 2, 3, 4, 5], "labels": [1, 9, 3, -100, 8], "seq_lengths": [2, 3]})];
    let dataset = case.prepare(&case.rows(&own, json!({}))).open().unwrap();
    let row = dataset.row(0);
    assert_eq!([0, 1, 2, 3, 4].map(|position| row.label(position)), [None, Some(9), None, None, Some(8)]);
    assert_eq!((row.documents().collect::<Vec<_>>(), row.target_count()), (vec![0..2, 2..5], 2));

    let masked = [
        json!({"input_ids": [32, 33, 34, 35], "completion_mask": [0, 0, 1, 1], "assistant_masks": [1, 1, 1, 0]}),
    ];
    let by_default = case.prepare(&case.rows(&masked, json!({})));
    assert_eq!(case.show(&by_default), ["A⟦BC⟧D"]);
    assert_warns(&by_default, "`completion_mask` is not applied");
    assert_eq!(case.shown(&case.rows(&masked, json!({"completion_only_loss": true}))), ["AB⟦C⟧D"]);
}

#[test]
fn long_rows_are_truncated_and_counted() {
    let case = Case::new();
    let pair = |prompt, completion| json!({"prompt": prompt, "completion": completion});
    let rows = [pair("a", "b"), pair("a", "bcdefg"), pair("abcdefghijklmnopq", "r")];
    let prepared = case.prepare(&case.rows(&rows, json!({"max_length": 5})));
    assert_eq!(case.show(&prepared), ["<s>a⟦b</s>⟧", "<s>a⟦bcd⟧"]);
    let statistics = &prepared.statistics;
    assert_eq!(
        statistics.to_string(),
        "3 rows, 9 tokens, 55.6% trained; 2 truncated by 19 tokens in all, 1 dropped"
    );
    assert_eq!(
        statistics.lengths.iter().map(|bucket| (bucket.up_to, bucket.rows)).collect::<Vec<_>>(),
        [(16, 2), (32, 1)]
    );
    assert_warns(&prepared, "No target is left in 1 row of 3: dropped. Raise --max_length");

    let ends = case.shown(&case.rows(&rows, json!({"max_length": 4, "truncation_mode": "keep_end"})));
    assert_eq!(ends, ["<s>a⟦b</s>⟧", "e⟦fg</s>⟧", "pq⟦r</s>⟧"]);
    assert_warns(
        &case.prepare(&case.rows(&rows, json!({"max_length": 3}))),
        "end token </s> is never a target",
    );
    case.refuses(
        &case.rows(&rows, json!({"max_length": 2})),
        "no targets: no token would be trained. --max_length truncates 3",
    );
}

#[test]
fn likely_mistakes_get_a_warning_with_their_line() {
    let case = Case::new();
    let rows = [json!({"text": "fine"}), json!({"text": "<s>twice"}), json!({"text": "<s>again"})];
    let prepared = case.prepare(&case.rows(&rows, json!({"completion_only_loss": true})));
    assert_warns(
        &prepared,
        &format!("BOS is doubled in 2 rows (first: {}: line 2)", case.path("rows.jsonl").display()),
    );
    assert_warns(&prepared, "--completion_only_loss masks nothing");
    let odd = [json!({"messages": [{"role": "User", "content": "hi"}]})];
    assert_warns(&case.prepare(&case.rows(&odd, json!({}))), "A role is not system, user");
    let typo = case.rows(&odd, json!({"dataset_text_field": "txet"}));
    assert_warns(&case.prepare(&typo), "--dataset_text_field is not what is trained in 1 row");
    let padded = [json!({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]})];
    assert_warns(&case.prepare(&case.rows(&padded, json!({}))), "`attention_mask` marks padding");
    let merged = [json!({"prompt": "a<en", "completion": "d>"})];
    assert_warns(&case.prepare(&case.rows(&merged, json!({}))), "The prompt's last tokens change");
}

#[test]
fn a_broken_row_is_named_by_line_and_field() {
    let case = Case::new();
    for (row, message) in [
        (json!({"body": "x", "id": 1}), "there is no field `text`, nor `messages`"),
        (json!({"prompt": "x"}), "there is no field `text`"),
        (json!({"text": null}), "`text` is empty"),
        (json!({"text": 7}), "field `text`: expected text, found 7"),
        (json!({"Text": "a", "TEXT": "b"}), "2 fields are named `text`"),
        (json!({"prompt": "x", "completion": []}), "field `completion`: expected text, found a list"),
        (json!({"messages": []}), "field `messages`: the list of messages is empty"),
        (json!({"messages": [{"content": "x"}]}), "field `messages`: message 1: `role` is missing"),
        (
            json!({"messages": [{"role": "user", "text": "x"}]}),
            "field `messages`: message 1: `content` is missing",
        ),
        (json!({"input_ids": []}), "the row has no tokens"),
        (json!({"input_ids": [1, -2]}), "field `input_ids`: invalid value"),
        (json!({"input_ids": [1, 2], "labels": [1]}), "field `labels`: 1 entries for 2 ids"),
        (json!({"input_ids": [1, 2], "labels": [1, -1]}), "field `labels`: -1 is neither"),
        (json!({"input_ids": [1, 260]}), "the token id 260 is outside the model's vocabulary of 260"),
        (json!({"input_ids": [1, 2], "labels": [1, 999]}), "the token id 999 is outside"),
        (json!([1]), "a row must be a JSON object"),
    ] {
        let options = case.rows(&[json!({"text": "fine"}), row, json!({"text": 0})], json!({}));
        case.refuses(&options, &format!("rows.jsonl: line 2: {message}"));
    }
    case.refuses(&case.rows(&[], json!({})), "there are no rows");
}

#[test]
fn a_learned_position_table_bounds_documents_not_packed_rows() {
    let case = Case::new();
    let limits = ModelLimits { max_positions: Some(8), ..LIMITS };
    let attempt = |text: &str, options| {
        case.try_prepare(
            &case.rows(&[json!({"text": text}), json!({"text": text})], options),
            Split::Train,
            limits,
        )
    };
    assert_eq!(attempt("sixsix", json!({"packing": true})).unwrap().statistics.longest_row, 16);
    assert!(
        attempt("seven..", json!({})).unwrap_err().contains("has 9 tokens, but the model has learned only 8")
    );
    assert!(attempt("sixsix", json!({"packing": true, "packing_strategy": "wrapped"})).is_err());
}

#[test]
fn the_preview_marks_trained_text_and_keeps_control_characters_from_the_terminal() {
    let case = Case::new();
    let prepared =
        case.prepare(&case.rows(&[json!({"prompt": "\u{1b}[2Jq\n", "completion": "a"})], json!({})));
    let shown = Preview::new(&prepared, &case.tokenizer, 3).unwrap().render(PreviewStyle::default());
    assert!(shown.contains(&format!("1-16  {}  1\n", "█".repeat(40))), "{shown}");
    assert!(shown.ends_with("Row 1: 9 tokens, 2 trained\n  > <s>\\u{1b}[2Jq\\n\n    ⟦a</s>⟧\n"), "{shown}");
}

#[test]
fn the_preview_shortens_a_long_row_unless_it_is_wanted_whole() {
    let (case, text) = (Case::new(), format!("{0}middle{0}", "x".repeat(200)));
    let prepared = case.prepare(&case.rows(&[json!({"text": text})], json!({})));
    let preview = Preview::new(&prepared, &case.tokenizer, 1).unwrap();
    let shortened = preview.render(PreviewStyle::default());
    assert!(shortened.contains("[… 170 more characters …]"), "{shortened}");
    assert!(shortened.contains("--show_rows N shows rows whole"), "{shortened}");
    assert!(preview.render(PreviewStyle { whole_rows: true, colour: false }).contains(&text));
}

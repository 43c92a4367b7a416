use std::fs;
use std::path::Path;

use safetensors::tensor::{SafeTensors, TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tokenizer::{bpe_folder, ids, load, opt_config};
use super::{assert_refused, find, folder, names_in, open_weights, whole};
use crate::disk::read_json;
use crate::weights::dtype::CHUNK;
use crate::{Dtype, ExportSettings, ModelCard, Need, WeightLayout, free_space, write_model_folder};

fn tensors() -> [(String, Vec<usize>); 3] {
    [("small".into(), vec![3, 5]), ("large".into(), vec![3 * CHUNK + 11]), ("one".into(), vec![1])]
}

fn typed(dtype: Dtype) -> [(String, Vec<usize>, Dtype); 3] {
    tensors().map(|(name, shape)| (name, shape, dtype))
}

/// Values that every type holds exactly.
fn values(shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product()).map(|at: usize| (at % 251) as f32 - 100.0).collect()
}

/// Writes the tensors as two ranks do.
fn export(layout: &WeightLayout, dir: &Path) {
    layout.create(dir).unwrap();
    for rank in [1, 0] {
        let writer = layout.writer(dir).unwrap();
        for (index, (_, shape)) in tensors().iter().enumerate() {
            let values = values(shape);
            let (first, end) = (rank * values.len() / 2, (rank + 1) * values.len() / 2);
            writer.write(index, first, &values[first..end]).unwrap();
        }
        writer.sync().unwrap();
    }
    layout.finish(dir).unwrap();
}

fn assert_holds_the_tensors(dir: &Path, dtype: Dtype) {
    let weights = open_weights(dir).unwrap();
    assert_eq!(weights.stored_dtype(weights.names()), dtype);
    for (name, shape) in tensors() {
        assert_eq!(weights.shape(&name).unwrap(), shape);
        assert!(whole(&weights, &name) == values(&shape), "{name}");
    }
}

#[test]
fn slices_written_by_ranks_make_a_valid_file() {
    for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
        let (dir, layout) =
            (folder(&[("notes", "")]), WeightLayout::new("model", typed(dtype), &[], &[("base", "1f")]));
        export(&layout, dir.path());
        assert_holds_the_tensors(dir.path(), dtype);
        let bytes = fs::read(dir.path().join("model.safetensors")).unwrap();
        assert_eq!(bytes.len() as u64, layout.total_bytes());
        let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        assert_eq!(json!(header.metadata()), json!({"format": "pt", "base": "1f"}));
        assert_eq!(open_weights(dir.path()).unwrap().metadata("base"), Some("1f"));
    }
}

#[test]
fn weights_past_the_limit_get_shards_and_an_index() {
    let dir = folder(&[] as &[(&str, &str)]);
    let dir = dir.path();
    export(
        &WeightLayout::with_shard_limit("model", typed(Dtype::Bf16), &[], &[], 6 * CHUNK as u64 + 52),
        dir,
    );
    assert_eq!(
        names_in(dir).join(" "),
        "config.json model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json"
    );
    assert_holds_the_tensors(dir, Dtype::Bf16);
    let index: Value = read_json(&dir.join("model.safetensors.index.json")).unwrap();
    assert_eq!(index["metadata"]["total_size"], 6 * CHUNK + 54);
}

#[test]
fn copies_keep_their_types_and_bytes_and_are_aligned_sharded_and_checksummed() {
    use safetensors::Dtype::{BF16, BOOL, F32, F64, I64};
    let stored = [
        ("flags", BOOL, vec![3]),
        ("count", I64, vec![]),
        ("empty", F64, vec![0, 2]),
        ("tower", F32, vec![700_001]),
        ("odd", BF16, vec![5]),
    ];
    let bytes: Vec<u8> = (0..2_800_004).map(|at| (at % 253) as u8).collect();
    let views = stored.clone().map(|(name, dtype, shape)| {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorView::new(dtype, shape, &bytes[..len]).unwrap())
    });
    let source = folder(&[("model.safetensors", safetensors::serialize(views.clone(), None).unwrap())]);
    let source = open_weights(source.path()).unwrap();
    let copies = stored.map(|(name, ..)| source.raw_tensor(name).unwrap());

    let out = folder(&[] as &[(&str, &str)]);
    let layout = WeightLayout::with_shard_limit("model", typed(Dtype::Bf16), &copies, &[], 3_000_000);
    layout.create(out.path()).unwrap();
    let mut partials = [0; 2];
    for (rank, (_, shape)) in tensors().iter().enumerate() {
        let writer = layout.writer(out.path()).unwrap();
        writer.write(rank, 0, &values(shape)).unwrap();
        writer.copy(&source, rank, 3).unwrap();
        partials.iter_mut().zip(writer.partial_crc32s()).for_each(|(sum, partial)| *sum ^= partial);
    }
    assert_eq!(layout.finish(out.path()).unwrap().len(), 3);

    let index: Value = read_json(&out.path().join("model.safetensors.index.json")).unwrap();
    for (name, view) in views {
        let file = fs::read(out.path().join(index["weight_map"][name].as_str().unwrap())).unwrap();
        assert!(SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap() == view, "{name}");
    }
    for (name, crc) in layout.checksums(&partials) {
        let file = fs::read(out.path().join(name)).unwrap();
        assert_eq!(crc32fast::hash(&file), crc);
        for (name, info) in SafeTensors::read_metadata(&file).unwrap().1.tensors() {
            assert_eq!(info.data_offsets.0 % (info.dtype.bitsize() / 8), 0, "{name}");
        }
    }
    let written = open_weights(out.path()).unwrap();
    assert!(tensors().iter().all(|(name, shape)| whole(&written, name) == values(shape)));
}

#[test]
fn copies_from_torch_save_are_in_row_major_order() {
    let source =
        open_weights(folder(&[("pytorch_model.bin", include_bytes!("fixtures/zip.bin"))]).path()).unwrap();
    let copies: Vec<_> = source.names().filter_map(|name| source.raw_tensor(name)).collect();
    let (out, layout) = (folder(&[("notes", "")]), WeightLayout::new("model", [], &copies, &[]));
    layout.create(out.path()).unwrap();
    layout.writer(out.path()).unwrap().copy(&source, 0, 1).unwrap();
    let written = open_weights(out.path()).unwrap();
    for name in ["single", "half", "brain", "tail", "transposed", "scalar"] {
        assert_eq!(whole(&written, name), whole(&source, name), "{name}");
        assert_eq!(written.stored_dtype([name]), source.stored_dtype([name]), "{name}");
    }
    assert_refused(written.check("mask"), "stored as BOOL");
}

#[test]
fn what_does_not_fit_is_refused() {
    let dir = TempDir::new().unwrap();
    let layout = WeightLayout::new("model", typed(Dtype::F16), &[], &[]);
    layout.create(dir.path()).unwrap();
    let writer = layout.writer(dir.path()).unwrap();
    assert_refused(writer.write(0, 14, &[0.0; 2]), "15 elements");
    assert_refused(writer.write(0, 0, &[1e5]), "too large for float16");
    assert!(free_space(&dir.path().join("not/yet")).unwrap() > layout.total_bytes());
}

fn export_folder(source: &Path, out: &Path, settings: &ExportSettings) {
    write_model_folder(out, &find(source, Need::Metadata).unwrap(), &load(source).unwrap(), settings)
        .unwrap();
}

#[test]
fn the_exported_folder_describes_the_trained_model() {
    let config =
        r#"{"model_type": "opt", "torch_dtype": "float16", "eos_token_id": 2, "_name_or_path": "some/dir"}"#;
    let generation = r#"{"temperature": 0.5, "_from_model_config": true}"#;
    let source = bpe_folder(opt_config(), &[("config.json", config), ("generation_config.json", generation)]);
    let out = folder(&[("special_tokens_map.json", r#"{"pad_token": "left by another model"}"#)]);
    let settings = ExportSettings {
        extra_eos_ids: vec![0, 2],
        chat_template: Some("{{ messages }}".into()),
        eos_token: Some("<|endoftext|>".into()),
        ..ExportSettings::new(Dtype::Bf16)
    };
    export_folder(source.path(), out.path(), &settings);

    let read = |name| read_json::<Value>(&out.path().join(name)).unwrap();
    assert_eq!(
        read("config.json"),
        json!({"model_type": "opt", "dtype": "bfloat16", "torch_dtype": "bfloat16", "use_cache": false,
               "bos_token_id": 2, "eos_token_id": [2, 3], "pad_token_id": 1})
    );
    assert_eq!(
        read("generation_config.json"),
        json!({"temperature": 0.5, "bos_token_id": 2, "eos_token_id": [2, 3, 0], "pad_token_id": 1})
    );
    let tokenizer = load(out.path()).unwrap();
    assert_eq!(ids(&tokenizer, "ab ab</s>"), [2, 7, 8, 2]);
    assert_eq!((tokenizer.eos().unwrap().id, tokenizer.special_tokens()["pad_token"].id), (3, 1));
    assert_eq!(tokenizer.chat_template(), Some("{{ messages }}"));

    let out = TempDir::new().unwrap();
    export_folder(bpe_folder(json!({}), &[]).path(), out.path(), &ExportSettings::new(Dtype::F32));
    assert_eq!(read_json::<Value>(&out.path().join("config.json")).unwrap()["pad_token_id"], 3);
    assert_eq!(load(out.path()).unwrap().chat_template(), None);
}

#[test]
fn the_exported_tokenizer_keeps_what_a_processor_asks_of_it() {
    let config = json!({
        "processor_class": "Gemma4Processor",
        "response_template": {"start": "a"},
        "boi_token": "<boi>",
        "model_specific_special_tokens": {"image_token": "<image>"},
        "extra_special_tokens": ["<video>"],
    });
    let (source, out) = (bpe_folder(config.clone(), &[]), TempDir::new().unwrap());
    export_folder(source.path(), out.path(), &ExportSettings::new(Dtype::F32));
    let saved: Value = read_json(&out.path().join("tokenizer_config.json")).unwrap();
    for key in ["processor_class", "response_template", "boi_token"] {
        assert_eq!(saved[key], config[key]);
    }
    assert_eq!(saved["extra_special_tokens"], json!({"boi_token": "<boi>", "image_token": "<image>"}));
    assert_eq!(saved["additional_special_tokens"], json!(["<video>"]));
    let [before, after] = [&source, &out].map(|dir| ids(&load(dir.path()).unwrap(), "<boi><image><video>"));
    assert_eq!((before.len(), &before), (3, &after));
}

#[test]
fn a_wrappers_config_is_edited_where_transformers_reads_it() {
    let config = r#"{"model_type": "opt", "eos_token_id": [1, 5], "vision_config": {"dtype": "bfloat16"},
                     "text_config": {"vocab_size": 8, "dtype": "bfloat16", "eos_token_id": 1}}"#;
    let source = bpe_folder(opt_config(), &[("config.json", config), ("processor_config.json", "{ }")]);
    let settings = ExportSettings {
        vocab_size: Some(12),
        per_layer_vocab_size: Some(12),
        unties_head: true,
        ..ExportSettings::new(Dtype::F32)
    };
    let out = TempDir::new().unwrap();
    export_folder(source.path(), out.path(), &settings);
    assert_eq!(
        read_json::<Value>(&out.path().join("config.json")).unwrap(),
        json!({
            "model_type": "opt", "eos_token_id": [1, 5, 2], "vision_config": {"dtype": "bfloat16"},
            "dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": false,
            "text_config": {
                "vocab_size": 12, "vocab_size_per_layer_input": 12, "dtype": "float32", "torch_dtype": "float32",
                "use_cache": false, "tie_word_embeddings": false,
                "bos_token_id": 2, "eos_token_id": [1, 2], "pad_token_id": 1,
            },
        })
    );
    assert_eq!(fs::read(out.path().join("processor_config.json")).unwrap(), b"{ }");
}

#[test]
fn a_processors_own_template_stays_only_while_it_is_the_saved_one() {
    let (config, processor) = (r#"{"vision_config": {}}"#, r#"{"chat_template": "old", "patch_size": 2}"#);
    let mut tokenizer = opt_config();
    tokenizer["tokenizer_class"] = json!("GPT2Tokenizer");
    let source = bpe_folder(tokenizer, &[("config.json", config), ("processor_config.json", processor)]);
    let saved = |chat_template| {
        let out = TempDir::new().unwrap();
        export_folder(
            source.path(),
            out.path(),
            &ExportSettings { chat_template, ..ExportSettings::new(Dtype::F32) },
        );
        let template = load(out.path()).unwrap().chat_template().unwrap().to_owned();
        (fs::read_to_string(out.path().join("processor_config.json")).unwrap(), template)
    };
    assert_eq!(saved(None), (processor.to_owned(), "old".to_owned()));
    assert_eq!(saved(Some("new".into())), ("{\n  \"patch_size\": 2\n}\n".to_owned(), "new".to_owned()));
}

#[test]
fn the_card_escapes_names() {
    let (source, out) = (bpe_folder(json!({}), &[]), TempDir::new().unwrap());
    let readme = out.path().join("README.md");
    let export = |dataset: &str| {
        let facts = vec![("Steps".into(), "8".into())];
        let card = Some(ModelCard { dataset: dataset.into(), facts, ..ModelCard::default() });
        export_folder(source.path(), out.path(), &ExportSettings { card, ..ExportSettings::new(Dtype::F32) });
        fs::read_to_string(&readme).unwrap()
    };
    assert!(export("first").contains("| Data | first |\n| Steps | 8 |\n"));
    assert!(export("a|b\n<i>").contains(r"| Data | a\|b \<i\> |"));
}

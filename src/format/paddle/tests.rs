use super::{Sharded, plan, read};
use crate::checkpoint::Tensors;
use crate::format::safetensors;
use crate::format::tests::{counting, fixture, written};
use crate::tensor::{DType, Tensor};

#[test]
fn each_form_that_paddle_saved_gives_its_global_tensors() {
    for (folder, expected, shards) in [("tp1", "tp1", 1), ("tp1_safetensors", "tp1", 1), ("tp2", "tp2", 2)] {
        let flex = read(&fixture(&format!("paddle/{folder}"))).unwrap();
        let expected = fixture(&format!("paddle/expected_{expected}.safetensors"));
        let expected = safetensors::read_file(&expected).unwrap();
        assert!(flex.saved.tensors.keys().eq(expected.keys()));
        for (key, tensor) in &expected {
            assert!(flex.saved.tensors[key].same_bytes(tensor).unwrap(), "{folder}: {key}");
        }
        let cuts = &flex.cuts["model.layers.0.mlp.up_gate_proj.weight"];
        assert_eq!((cuts[0].len(), cuts[1].len()), (1, shards));
    }
}

#[test]
fn written_shards_lie_side_by_side_and_a_short_file_is_found() {
    let shards = vec![counting(DType::BF16, &[3, 2]), Tensor::zeros(DType::BF16, vec![3, 2])];
    let entry = Sharded { key: "w".into(), axis: 1, shards: shards.clone() };
    let root = written(&plan(&[entry], &Tensors::new()).unwrap());
    let whole = Tensor::concat(shards, 1).unwrap();
    assert!(read(root.path()).unwrap().saved.tensors["w"].same_bytes(&whole).unwrap());

    let file = std::fs::File::options().write(true).open(root.path().join("1_0.distcp")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let error = read(root.path()).err().unwrap();
    assert!(
        error.is_damage() && error.to_string().contains("1_0.distcp: the pickle is truncated"),
        "{error}"
    );
}

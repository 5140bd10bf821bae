"""The public TF1 programs, each at a pinned commit, with command lines that keep it small."""

from benchmarks.tf1_programs import detection
from benchmarks.tf1_programs.detection import NVIDIA
from benchmarks.tf1_programs.program import Program

_HOROVOD = "horovod/horovod@2626dc87a3a8eb8fb7d2216198ce45bce0f9e65a examples"
DLLOGGER = "NVIDIA/dllogger@0478734ff7be75adde8d160e04872664d1c62e5f"
_BERT = "--bert_config_file={data}/bert_config.json --output_dir=run --max_seq_length=32"

PROGRAMS = {
    "nvidia_bert": Program(
        f"{NVIDIA} TensorFlow/LanguageModeling/BERT",
        f"""run_pretraining.py {_BERT} --input_files_dir={{data}}/pretraining --do_train
        --eval_files_dir={{data}}/pretraining --max_predictions_per_seq=5 --train_batch_size=4
        --num_train_steps=8 --num_warmup_steps=0 --optimizer_type=adam --noamp --nouse_xla
        --do_eval --max_eval_steps=3 --dllog_path=log.json --display_loss_steps=1""",
        "TensorFlow/LanguageModeling/BERT",
    ),
    "nvidia_resnet": Program(
        f"{NVIDIA} TensorFlow/Classification/ConvNets",
        """main.py --arch=resnet50 --mode=train_and_evaluate --data_dir={data}/records --cpu
        --iter_unit=batch --num_iter=6 --batch_size=2 --warmup_steps=0 --results_dir=run
        --data_format=NHWC --lr_init=0.001 --seed=1""",
        "TensorFlow/Classification/ConvNets",
        drifts=True,
    ),
    **detection.PROGRAMS,
    "horovod_keras": Program(_HOROVOD, "examples/keras/keras_mnist.py", is_long=True),
    "horovod_session": Program(_HOROVOD, "examples/tensorflow/tensorflow_mnist.py", is_long=True),
    "horovod_estimator": Program(
        _HOROVOD, "examples/tensorflow/tensorflow_mnist_estimator.py", is_long=True
    ),
    "nmt": Program(
        "tensorflow/nmt@0be864257a76c151eef20ea689755f08bc1faf4e",
        """-m nmt.nmt --src=src --tgt=tgt --vocab_prefix=words --train_prefix={data}/text/train
        --dev_prefix={data}/text/dev --out_dir=run --num_train_steps=6 --num_units=16
        --batch_size=4 --attention=scaled_luong --encoder_type=bi --infer_mode=beam_search
        --beam_width=3 --num_buckets=1""",
        places={"words.src": "words.txt", "words.tgt": "words.txt"},
    ),
    "char_rnn": Program(
        "sherjilozair/char-rnn-tensorflow@4bff62d34ba6d536f052145cd3f8f79b6fa11365",
        "train.py --data_dir={data}/text --rnn_size=16 --seq_length=8 --num_epochs=1",
        after=["sample.py -n=20"],
    ),
    "text_cnn": Program(
        "dennybritz/cnn-text-classification-tf@18762b459e21d9c70e5c242f8d43fc4e6db37a0d",
        """train.py --positive_data_file={data}/text/a.txt --num_epochs=1 --evaluate_every=3
        --negative_data_file={data}/text/b.txt --checkpoint_every=3""",
    ),
    "tf_ner": Program(
        "guillaumegenthial/tf_ner@e9bca45c7a3d73e1b7ee5ce12ff4f33e4598f9d9 .",
        "main.py",
        "models/chars_lstm_lstm_crf",
        imports=["guillaumegenthial/tf_metrics@ee93c3385e76af89c82d11333b47c2c38ba64196"],
    ),
    "bert_bilstm_crf": Program(
        "macanv/BERT-BiLSTM-CRF-NER@ccf3f093f0ac803e435cb8e8598fdddc2ba1105d",
        """run.py -data_dir={data}/ner -bert_config_file={data}/bert_config.json -output_dir=run
        -vocab_file={data}/vocab.txt -init_checkpoint= -max_seq_length=16 -batch_size=4
        -num_train_epochs=1 -lstm_size=8 -learning_rate=1e-4""",
    ),
    "efficientnet": Program(
        "tensorflow/tpu@a52b5229a82da1201e448a3002945ce7e0160c49 models/official/efficientnet",
        """main.py --nouse_tpu --data_dir={data}/records --model_dir=run --train_steps=6
        --train_batch_size=4 --eval_batch_size=2 --num_eval_images=4 --input_image_size=64
        --skip_host_call --notranspose_input --num_label_classes=3 --width_coefficient=0.25
        --depth_coefficient=0.25 --num_train_images=16""",
        "models/official/efficientnet",
    ),
    "tf_cnn_benchmarks": Program(
        "tensorflow/benchmarks@aef6daa90a467a1fc7ce8395cd0067e5fda1ecff",
        """tf_cnn_benchmarks.py --device=cpu --local_parameter_device=cpu --data_format=NHWC
        --model=resnet20 --data_name=cifar10 --batch_size=8 --num_batches=6
        --num_warmup_batches=0 --init_learning_rate=0.01""",
        "scripts/tf_cnn_benchmarks",
        # By update 3 or 4, its weights' noise on TensorFlow 1.15 is too large for a verdict.
        verify_flags=["--updates=2"],
    ),
    "gcn": Program(
        "tkipf/gcn@39a4089fe72ad9f055ed6fdb9746abdcfebc4d81 *.py gcn/data/ind.cora.*",
        "train.py --epochs=8 --model=gcn_cheby --max_degree=1",
        "gcn",
        path=[".."],
    ),
    "google_bert": Program(
        "google-research/bert@eedf5716ce1268e56f0a50264a88cafad334ac61",
        f"""run_classifier.py {_BERT} --task_name=mrpc --data_dir={{data}}/mrpc --do_train
        --do_eval --vocab_file={{data}}/vocab.txt --train_batch_size=4 --num_train_epochs=1""",
    ),
    "electra": Program(
        "google-research/electra@8a46635f32083ada044d7e9ad09604742600ee7b",
        """run_pretraining.py --data-dir={data} --model-name=run
        --hparams='{"max_seq_length":32,
        "vocab_size":45,"train_batch_size":4,"num_train_steps":6,"num_warmup_steps":0,
        "model_hparam_overrides":{"num_hidden_layers":2}}'""",
        before=[
            """build_pretraining_dataset.py --corpus-dir={data}/documents --max-seq-length=32
            --vocab-file={data}/vocab.txt --output-dir={data}/pretrain_tfrecords"""
        ],
    ),
    "transformer_xl": Program(
        "kimiyoung/transformer-xl@44781ed21dbaec88b280f74d9ae2877f52b492a5",
        """train_gpu.py --data_dir={data}/text/tfrecords
        --record_info_dir={data}/text/tfrecords
        --corpus_info_path={data}/text/corpus-info.json --model_dir=run --num_core_per_host=1
        --train_batch_size=4 --train_steps=6 --tgt_len=8 --mem_len=8 --n_layer=2 --d_model=16
        --d_embed=16 --n_head=2 --d_head=8 --d_inner=16 --save_steps=6""",
        "tf",
        before=[
            """data_utils.py --data_dir={data}/text --dataset=ptb --tgt_len=8 --nouse_tpu
            --per_host_train_bsz=4 --per_host_valid_bsz=4 --num_passes=1"""
        ],
    ),
    "dcgan": Program(
        "carpedm20/DCGAN-tensorflow@85edbcdc9a9183419b2d2654fe37d4281177bfb5",
        """main.py --train --data_dir={data}/photos --dataset=a --input_height=96 --crop
        --output_height=16 --batch_size=4 --epoch=2""",
        drifts=True,
    ),
    "sequence_tagging": Program(
        "guillaumegenthial/sequence_tagging@5cb9890e7c52e35a1239378da43a8de7be508003",
        "train.py",
        before=["build_data.py"],
        is_long=True,
        places={"data/test.txt": "ner/test.txt", "data/glove.6B/glove.6B.300d.txt": "vectors.txt"},
    ),
    "word_rnn": Program(
        "hunkim/word-rnn-tensorflow@5df11c5578a43bf0b732e0bcb63ee8fec7a29d33",
        "train.py --data_dir={data}/text --rnn_size=16 --seq_length=4 --num_epochs=1",
        after=["sample.py -n=10 --pick=2 --prime=ba"],
        places={"save": "mrpc"},
    ),
    "gat": Program(
        "PetarV-/GAT@5af87e7fce2b90ae1cbd621cd58059036a3c7436 *.py data/ind.cora.*",
        "execute_cora.py",
        is_long=True,
        places={"pre_trained/cora": "mrpc"},
    ),
    "gae": Program(
        "tkipf/gae@0ebbe9b9a8f496eb12deb9aa6a62e7016b5a5ac3 *.py gae/data/ind.cora.*",
        "train.py --epochs=6 --model=gcn_vae",
        "gae",
        path=[".."],
    ),
    "zh_ner": Program(
        "Determined22/zh-NER-TF@e4a8732de88071dac5d1fce8da18de98365389fa *.py */word2id.pkl",
        "main.py --mode=train --batch_size=4 --hidden_dim=16 --embedding_dim=16",
        is_long=True,
        places={"data_path/train_data": "ner/train.txt", "data_path/test_data": "ner/test.txt"},
    ),
    "vae": Program(
        "wiseodd/generative-models@b930d5fa9e2f69adfd4ea8ec759f38f6ce6da4c2",
        "vae_tensorflow.py",
        "VAE/vanilla_vae",
        is_long=True,
        places={"../../MNIST_data": "mnist"},
    ),
    "news_cnn": Program(
        "gaussic/text-classification-cnn-rnn@90dd55cccacac663e87445ed356bf59307864168",
        "run_cnn.py train",
        after=["run_cnn.py test"],
        places={f"data/cnews/cnews.{x}.txt": "news.txt" for x in ("train", "val", "test")},
    ),
    "ngcf": Program(
        "xiangwang1223/neural_graph_collaborative_filtering@a718a4f2df7c3942ca0df6759926975762c61eed",
        "NGCF.py --data_path={data}/ --dataset=clicks --epoch=10 --batch_size=16 --Ks=[2,4]",
        "NGCF",
    ),
    "cyclegan": Program(
        "xhujoy/CycleGAN-tensorflow@bd19873a2eca15383ab70786ec0beadcd6e00c7f",
        "main.py --dataset_dir=x --epoch=1 --load_size=40 --fine_size=32 --ngf=4 --ndf=4",
        places={"datasets/x/trainA": "photos/a", "datasets/x/trainB": "photos/b"},
    ),
    "pix2pix": Program(
        "affinelayer/pix2pix-tensorflow@0f2174424356162920fc25067e63db2bcf19f4e7",
        """pix2pix.py --mode=train --input_dir={data}/photos/a --output_dir=run --max_steps=6
        --ngf=4 --ndf=4 --seed=1""",
    ),
    "tutorial_lstm": Program(
        "nlintz/TensorFlow-Tutorials@d6bdab7df46492446c48537fcf37e20ba44e8168",
        "07_lstm.py",
        is_long=True,
        places={"MNIST_data": "mnist"},
    ),
    "transformer": Program(
        "Kyubyong/transformer@fb023bb097e08d53baf25b46a9da490beba51a21",
        """train.py --train1={data}/text/train.src --train2={data}/text/train.tgt --maxlen2=14
        --eval1={data}/text/dev.src --eval2={data}/text/dev.tgt --vocab={data}/pieces.txt
        --vocab_size=44 --batch_size=2 --d_model=16 --d_ff=16 --num_blocks=1 --num_heads=2
        --warmup_steps=2""",
        is_long=True,
    ),
}

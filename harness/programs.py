"""The programs, and one line on each."""

PROGRAMS = {
    "demo": "Make records, pretrain a tiny model, evaluate it, freeze it and run it",
    "bert_data": "Turn text into BERT pretraining TFRecords",
    "bert_pretrain": "Pretrain and evaluate BERT, alone or under horovodrun",
    "freeze": "Export a checkpoint as a frozen inference graph",
    "records": "Count, verify and show TFRecord files",
    "launch": "Run horovodrun, and restart the job when it fails",
    "install_horovod": "Build and install Horovod for this TensorFlow",
    "doctor": "Report versions and devices, with a remedy for each fault",
}

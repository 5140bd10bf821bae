"""The programs, and one line on each."""

PROGRAMS = {
    "demo": "Make records, pretrain a tiny model, evaluate it, freeze it and run it",
    "bert_data": "Turn text into BERT pretraining TFRecords",
    "bert_pretrain": "Pretrain and evaluate BERT, alone or under horovodrun",
    "resnet": "Train, evaluate and time ResNet, ResNeXt and SE-ResNeXt",
    "convnet": "Train small convolutional networks on MNIST and CIFAR-10",
    "weights": "Import weights from the Hugging Face hub or a folder",
    "freeze": "Export a checkpoint as a GraphDef, SavedModel, ONNX or TFLite file",
    "predict": "Run such an export on images or text",
    "records": "Inspect TFRecord files, or make them from folders of images",
    "launch": "Run horovodrun, and restart the job when it fails",
    "install_horovod": "Build and install Horovod for this TensorFlow",
    "doctor": "Report versions and devices, with a remedy for each fault",
}

description: Learnable weight scaling, of one factor for each class with all else frozen
extends: crt
stages.classifier.head: lws

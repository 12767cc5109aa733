# For images of 33 to 64 pixels a side, such as Tiny ImageNet's. Recipes use their `cifar` settings here too.
extends: cifar
image_size: 64
augment: {padding: 8}
preprocessing: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

description: Recent baselines, each with its published settings. Their budgets differ, so read the parameters and forward passes too
# On imagenet-lt the last four use a ResNet-50 and the first three a ResNet-10. Add model=resnet50 for one backbone.
rows:
  - {recipe: ce}
  - {recipe: balanced-softmax}
  - {recipe: bag-of-tricks}
  - {recipe: cmo}
  - {recipe: ride}
  - {recipe: proco}
  - {recipe: mdcs}

module {
  func.func @main(%arg0: tensor<3x6xf32>) -> tensor<3x4xf32> {
    %cst = stablehlo.constant dense_resource<__elided__> : tensor<6x8xf32> loc("0"("linear.py":134:0))
    %0 = stablehlo.dot_general %arg0, %cst, contracting_dims = [1] x [0] : (tensor<3x6xf32>, tensor<6x8xf32>) -> tensor<3x8xf32> loc("0"("linear.py":134:0))
    %cst_0 = stablehlo.constant dense<[[-0.181056097, -0.0147305736, 0.261099577, 0.405853152, 0.16202648, 0.055151429, 0.273724914, -0.24037756]]> : tensor<1x8xf32> loc("0"("linear.py":134:0))
    %1 = stablehlo.broadcast_in_dim %cst_0, dims = [0, 1] : (tensor<1x8xf32>) -> tensor<3x8xf32> loc("0"("linear.py":134:0))
    %2 = stablehlo.add %0, %1 : tensor<3x8xf32> loc("0"("linear.py":134:0))
    %3 = stablehlo.tanh %2 : tensor<3x8xf32> loc("1"("activation.py":432:0))
    %cst_1 = stablehlo.constant dense_resource<__elided__> : tensor<8x4xf32> loc("2"("linear.py":134:0))
    %4 = stablehlo.dot_general %3, %cst_1, contracting_dims = [1] x [0] : (tensor<3x8xf32>, tensor<8x4xf32>) -> tensor<3x4xf32> loc("2"("linear.py":134:0))
    %cst_2 = stablehlo.constant dense<[[0.13596113, -0.209410906, 0.1296096, 0.178794816]]> : tensor<1x4xf32> loc("2"("linear.py":134:0))
    %5 = stablehlo.broadcast_in_dim %cst_2, dims = [0, 1] : (tensor<1x4xf32>) -> tensor<3x4xf32> loc("2"("linear.py":134:0))
    %6 = stablehlo.add %4, %5 : tensor<3x4xf32> loc("2"("linear.py":134:0))
    %7 = stablehlo.logistic %6 : tensor<3x4xf32> loc("3"("activation.py":361:0))
    return %7 : tensor<3x4xf32>
  }
}
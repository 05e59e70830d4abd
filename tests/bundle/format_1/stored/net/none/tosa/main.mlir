module {
  func.func @main(%arg0: tensor<3x6xf32> {tosa.tensor_name = "input"}) -> (tensor<3x4xf32> {tosa.tensor_name = "output_0"}) {
    %0 = tosa.const_shape  {values = dense<[1, 3, 6]> : tensor<3xindex>} : () -> !tosa.shape<3> loc("0"("linear.py":134:0))
    %1 = tosa.reshape %arg0, %0 : (tensor<3x6xf32>, !tosa.shape<3>) -> tensor<1x3x6xf32> loc("0"("linear.py":134:0))
    %2 = "tosa.const"() <{values = dense<0.000000e+00> : tensor<1xf32>}> : () -> tensor<1xf32> loc("0"("linear.py":134:0))
    %3 = "tosa.const"() <{values = dense_resource<__elided__> : tensor<1x6x8xf32>}> : () -> tensor<1x6x8xf32> loc("0"("linear.py":134:0))
    %4 = tosa.matmul %1, %3, %2, %2 : (tensor<1x3x6xf32>, tensor<1x6x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x3x8xf32> loc("0"("linear.py":134:0))
    %5 = tosa.const_shape  {values = dense<[3, 8]> : tensor<2xindex>} : () -> !tosa.shape<2> loc("0"("linear.py":134:0))
    %6 = tosa.reshape %4, %5 : (tensor<1x3x8xf32>, !tosa.shape<2>) -> tensor<3x8xf32> loc("0"("linear.py":134:0))
    %7 = "tosa.const"() <{values = dense<[[-0.181056097, -0.0147305736, 0.261099577, 0.405853152, 0.16202648, 0.055151429, 0.273724914, -0.24037756]]> : tensor<1x8xf32>}> : () -> tensor<1x8xf32> loc("0"("linear.py":134:0))
    %8 = tosa.add %6, %7 : (tensor<3x8xf32>, tensor<1x8xf32>) -> tensor<3x8xf32> loc("0"("linear.py":134:0))
    %9 = tosa.tanh %8 : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("1"("activation.py":432:0))
    %10 = tosa.const_shape  {values = dense<[1, 3, 8]> : tensor<3xindex>} : () -> !tosa.shape<3> loc("2"("linear.py":134:0))
    %11 = tosa.reshape %9, %10 : (tensor<3x8xf32>, !tosa.shape<3>) -> tensor<1x3x8xf32> loc("2"("linear.py":134:0))
    %12 = "tosa.const"() <{values = dense_resource<__elided__> : tensor<1x8x4xf32>}> : () -> tensor<1x8x4xf32> loc("2"("linear.py":134:0))
    %13 = tosa.matmul %11, %12, %2, %2 : (tensor<1x3x8xf32>, tensor<1x8x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x3x4xf32> loc("2"("linear.py":134:0))
    %14 = tosa.const_shape  {values = dense<[3, 4]> : tensor<2xindex>} : () -> !tosa.shape<2> loc("2"("linear.py":134:0))
    %15 = tosa.reshape %13, %14 : (tensor<1x3x4xf32>, !tosa.shape<2>) -> tensor<3x4xf32> loc("2"("linear.py":134:0))
    %16 = "tosa.const"() <{values = dense<[[0.13596113, -0.209410906, 0.1296096, 0.178794816]]> : tensor<1x4xf32>}> : () -> tensor<1x4xf32> loc("2"("linear.py":134:0))
    %17 = tosa.add %15, %16 : (tensor<3x4xf32>, tensor<1x4xf32>) -> tensor<3x4xf32> loc("2"("linear.py":134:0))
    %18 = tosa.sigmoid %17 : (tensor<3x4xf32>) -> tensor<3x4xf32> loc("3"("activation.py":361:0))
    return %18 : tensor<3x4xf32>
  }
}
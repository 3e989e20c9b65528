// The oral PK model of models.py, for TMB.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(y);
  DATA_VECTOR(time);
  DATA_VECTOR(dose);
  DATA_IVECTOR(subject);
  PARAMETER_VECTOR(mu);
  PARAMETER_VECTOR(log_sd);
  PARAMETER(log_sigma);
  PARAMETER_MATRIX(b);

  Type loss = 0, sigma = exp(log_sigma);
  vector<Type> sd = exp(log_sd), ka(b.cols()), ke(b.cols()), scale(b.cols());
  for (int i = 0; i < b.cols(); i++) {
    for (int k = 0; k < 3; k++) loss -= dnorm(b(k, i), Type(0), sd(k), true);
    Type volume = exp(mu(2) + b(2, i));
    ka(i) = exp(mu(0) + b(0, i));
    ke(i) = exp(mu(1) + b(1, i)) / volume;
    scale(i) = ka(i) / (volume * (ka(i) - ke(i)));
  }
  for (int n = 0; n < y.size(); n++) {
    int i = subject(n);
    Type mean = dose(n) * scale(i) * (exp(-ke(i) * time(n)) - exp(-ka(i) * time(n)));
    loss -= dnorm(y(n), mean, sigma, true);
  }
  return loss;
}

! A Fortran program that spends 0.2 s of CPU time in an OpenMP loop of a module's procedure.
module solver
  implicit none
  private
  public :: relax
contains
  pure real(8) function damped(x)
    real(8), intent(in) :: x
    damped = sqrt(x + 1) / sqrt(x + 2) / (x + 3)
  end function

  subroutine relax(grid)
    real(8), intent(inout) :: grid(:)
    integer :: i
    !$omp parallel do
    do i = 1, size(grid)
      grid(i) = damped(grid(i))
    end do
  end subroutine
end module

program sweep
  use solver
  implicit none
  real(8), save :: grid(100000) = 1
  real(8) :: seconds = 0
  do while (seconds < 0.2)
    call relax(grid)
    call cpu_time(seconds)
  end do
  if (grid(1) < 0) stop 1
end program
